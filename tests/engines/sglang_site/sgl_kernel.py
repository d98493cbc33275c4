"""SGLang's CPU kernels are in no published wheel. It imports some by name, but without AMX it computes with PyTorch."""


def __getattr__(name):
    if not name.endswith("_cpu"):
        raise AttributeError(name)

    def absent(*arguments, **keywords):
        raise NotImplementedError(f"sgl_kernel.{name} is not installed")

    return absent
