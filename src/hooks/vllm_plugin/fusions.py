"""Puts the compile pass in each of vLLM's configurations, with finders for vLLM's own operators."""

from functools import cache, wraps
from typing import Any

from torch.fx import Graph, Node
from vllm.compilation.passes.inductor_pass import InductorPass, get_pass_context
from vllm.config import VllmConfig
from vllm.logger import init_logger

from ...runtime import is_enabled
from ...runtime.fusion.gates import Gate, joined_gate
from ...runtime.fusion.hook import fingerprint
from ...runtime.fusion.nodes import is_item, items, name_of, source
from ...runtime.fusion.norms import Norm, norm_of_sum
from ...runtime.fusion.rewriting import fuse
from ...runtime.torch_private import named_arguments

_logger = init_logger("vllm.gemmpick")
_SLOT = "post_grad_custom_post_pass"
_ACTIVATIONS = {"_C::silu_and_mul": "swiglu", "_C::gelu_tanh_and_mul": "geglu"}


def find_activation(result: Node) -> Gate | None:
    """These operators write to an output that they are given, so the graph has them in a wrapper."""
    if not is_item(result) or result.args[1] != 1:
        return None
    call = result.args[0]
    if not getattr(call.target, "__name__", "").startswith("auto_functionalized"):
        return None
    activation = _ACTIVATIONS.get(call.args[0].name())
    # The wrapper's second form may write to a view, and then returns its base.
    if not activation or any(key.endswith(("_size", "_dim")) for key in call.kwargs):
        return None
    return joined_gate(result, call.kwargs["input"], activation, {call})


def find_norm(result: Node) -> Norm | None:
    call = result.args[0] if is_item(result) and result.args[1] == 0 else result
    if name_of(call) not in ("vllm_ir::rms_norm", "vllm_ir::fused_add_rms_norm"):
        return None
    given, inner = named_arguments(call), {call, result}
    if given["variance_size"] is not None:
        return None
    if call is result:
        return norm_of_sum(source(given["x"], inner), result, given["weight"], given["epsilon"], inner)
    terms = given["x_residual"], given["x"]
    return Norm(terms, items(call, 1), result, given["weight"], given["epsilon"], inner)


class FusionPass(InductorPass):
    """Runs after the user's own pass, if there is one. It goes to each worker with the configuration."""

    def __init__(self, former: Any = None) -> None:
        self.former = former

    def __call__(self, graph: Graph) -> None:
        if self.former and self.former.is_applicable_for_range(get_pass_context().compile_range):
            self.former(graph)
        if is_enabled():
            for line in fuse(graph, [find_activation], [find_norm]):
                _logger.info_once("gemmpick, in a compiled graph: %s.", line)

    def uuid(self) -> str:
        """It enters the hash of the configuration, by which vLLM finds whole compiled models."""
        former, source_text = self.former and self.former.uuid(), self.hash_source(find_activation, find_norm)
        return str(
            self.hash_dict({"former": former, "source": source_text, "on": is_enabled() and fingerprint()})
        )


@cache
def install() -> None:
    """vLLM shows a configuration only to the plug-in of a platform, so this follows its own last step."""
    finish = VllmConfig.__post_init__

    @wraps(finish)
    def finish_and_add(config: Any) -> None:
        finish(config)
        options = config.compilation_config.inductor_compile_config
        if not isinstance(former := options.get(_SLOT), FusionPass):
            options[_SLOT] = FusionPass(former)

    VllmConfig.__post_init__ = finish_and_add
