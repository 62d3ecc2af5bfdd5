import pytest


@pytest.mark.parametrize("name", ["model.gguf", "Model-Q4_K_M.GGUF"])
def test_gguf_is_refused_with_a_pointer_to_the_route(cli, model, tmp_path, name):
    (folder := tmp_path / "repository").mkdir()
    (folder / name).write_bytes(b"GGUF" + bytes(60))
    sources = [("inspect", folder / name), ("dequantize", folder), ("inspect", f"org/model/{name}")]
    for arguments in (*sources, ("quantize", model, "-s", "nvfp4", "-o", tmp_path / name)):
        status, _, err = cli(*arguments)
        assert status == 2 and name in err and "docs/llama-cpp.md" in err
    assert not (tmp_path / name).exists()
