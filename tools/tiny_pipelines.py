"""Real diffusers pipelines, built small from their own classes, with text encoders that take any prompt."""

import diffusers
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WIDTH = 128
BLOCKS = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
HEADS = {"num_layers": 1, "attention_head_dim": 32, "num_attention_heads": 4}


def _tokenizer():
    letters = ["<pad>", "<unk>", *map(chr, range(32, 127))]
    inner = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, [], unk_token="<unk>"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>", model_max_length=77)


def _clip(kind=transformers.CLIPTextModel, width=WIDTH):
    sizes = {"hidden_size": width, "intermediate_size": 128, "num_attention_heads": 2, "projection_dim": width}
    return kind(
        transformers.CLIPTextConfig(vocab_size=128, num_hidden_layers=2, bos_token_id=0, eos_token_id=2, **sizes)
    )


def _t5(kind=transformers.T5EncoderModel):
    return kind(kind.config_class(vocab_size=128, d_model=WIDTH, d_kv=32, d_ff=256, num_layers=1, num_heads=4))


def _vae(channels=4):
    return diffusers.AutoencoderKL(block_out_channels=(32, 32), latent_channels=channels, shift_factor=0.0, **BLOCKS)


def flux():
    widths = {"joint_attention_dim": WIDTH, "pooled_projection_dim": WIDTH, "axes_dims_rope": (8, 12, 12)}
    transformer = diffusers.FluxTransformer2DModel(in_channels=16, num_single_layers=1, **HEADS, **widths)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.FluxPipeline(scheduler, _vae(), _clip(), _tokenizer(), _t5(), _tokenizer(), transformer)


def sd3():
    widths = dict.fromkeys(("joint_attention_dim", "caption_projection_dim", "pooled_projection_dim"), WIDTH)
    sizes = {"sample_size": 16, "in_channels": 4, "out_channels": 4, "pos_embed_max_size": 16, "num_layers": 2}
    transformer = diffusers.SD3Transformer2DModel(**HEADS | sizes, **widths)
    clips = (each for _ in range(2) for each in (_clip(transformers.CLIPTextModelWithProjection, 64), _tokenizer()))
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.StableDiffusion3Pipeline(transformer, scheduler, _vae(), *clips, _t5(), _tokenizer())


def wan():
    """With two denoisers, as Wan 2.2 has."""
    first, second = (diffusers.WanTransformer3DModel(text_dim=WIDTH, ffn_dim=256, **HEADS) for _ in range(2))
    vae = diffusers.AutoencoderKLWan(base_dim=3, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    encoder, scheduler = _t5(transformers.UMT5EncoderModel), diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.WanPipeline(_tokenizer(), encoder, vae, scheduler, first, second, boundary_ratio=0.5)


def unet():
    blocks = {"down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"), "block_out_channels": (32, WIDTH)}
    blocks["up_block_types"] = ("CrossAttnUpBlock2D", "UpBlock2D")
    denoiser = diffusers.UNet2DConditionModel(sample_size=16, layers_per_block=1, cross_attention_dim=WIDTH, **blocks)
    parts = _vae(), _clip(), _tokenizer(), denoiser, diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    return diffusers.StableDiffusionPipeline(*parts, None, None, requires_safety_checker=False)


PIPELINES = {make.__name__: make for make in (flux, sd3, wan, unet)}


def save_pipeline(name, folder, dtype=torch.bfloat16, **options):
    torch.manual_seed(0)
    PIPELINES[name]().to(dtype).save_pretrained(folder, **options)
    return folder
