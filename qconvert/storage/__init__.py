"""Bytes in and out: headers, folders, the Hub, staging and upload."""
