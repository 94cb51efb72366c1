"""Our own Hopper kernel: TMA and wgmma with no headers, compiled by NVRTC."""

from ..base import Backend
from ..nvrtc import NVRTC
from . import config, launcher, problems, resources, source, space, validity

CUDA = Backend(
    name="cuda",
    parse=config.FORM.parse,
    source=source.translation_unit,
    batch_order=lambda kernel: (kernel.name,),  # one kernel to a cubin
    load=launcher.load,
    config_type=config.CudaConfig,
    to_columns=config.FORM.to_columns,
    from_columns=config.FORM.from_columns,
    kernels=space.kernels,
    launches=space.launches,
    promising=space.promising,
    takes=problems.TAKES,
    check_sizes=problems.check_sizes,
    rejections=validity.rejections,
    fits=validity.fits,
    hardware=resources.hardware,
    spills=resources.spills,
    emit=source.emit,
    carry_over=space.carry_over,
    needs_padding=validity.needs_padding,
    padded=space.padded,
    tools=(NVRTC.version,),
)
