"""CUTLASS 3 kernels for SM90: the three TMA warp-specialised mainloops."""

from ..base import Backend
from ..nvcc import NVCC, load_kernel
from . import config, resources, source, space, validity

CUTLASS = Backend(
    parse=config.FORM.parse,
    source=source.translation_unit,
    batch_order=source.batch_order,
    load=load_kernel,
    config_type=config.CutlassConfig,
    to_columns=config.FORM.to_columns,
    from_columns=config.FORM.from_columns,
    kernels=space.kernels,
    launches=space.launches,
    promising=space.promising,
    check_problem=validity.check_problem,
    rejections=validity.rejections,
    fits=validity.fits,
    hardware=resources.hardware,
    emit=source.emit,
    quick_build=False,
    carry_over=space.carry_over,
    tools=(NVCC.version, source.header_version),
)
