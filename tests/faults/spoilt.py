"""Unusual tensors. Each function takes a dense one and gives another with the same values, if it has any."""

import torch
from torch.testing._internal.two_tensor import TwoTensor


class Subclass(torch.Tensor):
    pass


class LiesByProperty(torch.Tensor):
    """PyTorch's own kernels never ask Python where the elements are."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @property
    def shape(self):
        return torch.Size(size + 1 for size in self.size())

    def stride(self, *dim):
        return 0 if dim else (0,) * self.dim()

    def data_ptr(self):
        return 0


class LiesByTorchFunction(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is torch.Tensor.stride and len(args) == 1:
            return (0,) * args[0].dim()
        return super().__torch_function__(function, types, args, kwargs)


def misaligned(x):
    """At an odd address, as in a file that is mapped into memory."""
    buffer = bytearray(x.nbytes + 1)
    return torch.frombuffer(buffer, dtype=x.dtype, offset=1).view(x.shape).copy_(x)


def with_gaps(x):
    return x.new_zeros(*x.shape, 3)[..., 1].copy_(x)


def inference(x):
    with torch.inference_mode():
        return x.clone()


def resized(x, size):
    x.untyped_storage().resize_(size)
    return x


# These must give the right result. "expanded" and "zero" change the values.
READABLE = {
    "expanded": lambda x: x[:1].expand(x.shape),
    "zero": lambda x: torch._efficientzerotensor(x.shape, dtype=x.dtype),
    "gaps": with_gaps,
    "misaligned": misaligned,
    "inference": inference,
    "negated": lambda x: torch._neg_view(-x),
    "copy on write": torch._lazy_clone,
    "subclass": lambda x: x.as_subclass(Subclass),
    "lies by property": lambda x: x.as_subclass(LiesByProperty),
    "lies by torch function": lambda x: x.as_subclass(LiesByTorchFunction),
}
# These must raise.
UNREADABLE = {
    "freed": lambda x: resized(x, 0),
    "shrunk": lambda x: resized(x, x.nbytes - x.itemsize),
}
# These may do either.
FOREIGN = {
    "meta": lambda x: x.to("meta"),
    "fake": lambda x: torch._subclasses.FakeTensorMode().from_tensor(x),
    "sparse": lambda x: x.to_sparse(),
    "csr": lambda x: x.to_sparse_csr() if x.dim() > 1 else None,
    "nested": lambda x: torch.nested.as_nested_tensor(list(x)) if x.dim() > 1 else None,
    "jagged": lambda x: torch.nested.as_nested_tensor(list(x), layout=torch.jagged) if x.dim() > 1 else None,
    "mkldnn": lambda x: x.float().to_mkldnn(x.dtype) if x.is_floating_point() else None,
    "wrapper": lambda x: TwoTensor(x, x.clone()),
}


def dense(x):
    """The values, as an ordinary tensor."""
    if isinstance(x, TwoTensor):
        return x.a
    if x.is_nested:
        return torch.stack(x.unbind())
    if x.layout is not torch.strided:
        return x.to_dense()
    return x.as_subclass(torch.Tensor).detach().clone()
