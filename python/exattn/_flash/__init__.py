"""What exattn.flash_attn and exattn.flash_attn_3 share."""


def replace_flash_attn() -> None:
    """From now on, FlashAttention's modules, such as `flash_attn` and `flash_attn_3`, import as exattn's.

    Call it before the code that imports them, Transformers included.
    """
    from exattn._flash.stand_in import take_names

    take_names()
