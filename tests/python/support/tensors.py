import torch


def noise(shape, dtype, device="cpu"):
    """Random bytes, which include NaNs and other values that arithmetic would change."""
    size = (*shape[:-1], shape[-1] * dtype.itemsize)
    return torch.randint(0, 256, size, dtype=torch.uint8).to(device).view(dtype)


def same_bytes(first, second):
    def raw(tensor):
        return tensor.cpu().contiguous().flatten().view(torch.uint8)

    return (first.shape, first.dtype) == (second.shape, second.dtype) and torch.equal(
        raw(first), raw(second)
    )
