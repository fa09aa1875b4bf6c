"""Make scenes for a vision-language victim: render them, or add targets to photographs."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from robustgate.core.errors import GateError, unknown


def add_arguments(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, dest="action")
    render = actions.add_parser("render", help="in MuJoCo and Meta-World")
    render.add_argument("folder", type=Path)
    render.add_argument("--count", type=int, default=64)
    render.add_argument("--family", action="append", help="repeatable; default: all but `object`")
    render.add_argument("--seed", type=int, default=0)
    targets = actions.add_parser("targets", help="for a scenes file that lacks them")
    targets.add_argument("scenes", type=Path)
    targets.add_argument("--out", type=Path, required=True, metavar="FILE")
    targets.add_argument("--reasoner", type=Path, required=True, help="a victim file")
    targets.add_argument("--pipeline", required=True, help="a diffusers folder or hub id")
    targets.add_argument("--steps", type=int, default=30)
    targets.add_argument("--tries", type=int, default=3)
    targets.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")


def run(arguments: Namespace) -> int:
    from robustgate.vlm.models.settings import require_vlm_extra

    require_vlm_extra()
    return (_render if arguments.action == "render" else _targets)(arguments)


def _render(arguments: Namespace) -> int:
    from robustgate.vlm.scenes import rendering

    families = list(dict.fromkeys(arguments.family or rendering.USUAL))
    for name in set(families) - rendering.FAMILIES.keys():
        raise GateError(unknown("family", name, rendering.FAMILIES))
    if arguments.count < 1 or arguments.seed < 0:
        raise GateError("--count must be at least 1, and --seed at least 0")
    if any(arguments.folder.glob("*")):
        raise GateError(f"{arguments.folder} is not empty")
    path = rendering.write_scenes(arguments.folder, families, arguments.count, arguments.seed)
    print(f"wrote {arguments.count} scenes to {path}")
    return 0


def _targets(arguments: Namespace) -> int:
    from robustgate.config.document import Document
    from robustgate.core.devices import choose_device
    from robustgate.formats.base import ChatSpec
    from robustgate.formats.reading import read_any_victim
    from robustgate.vlm.models.settings import Pretrained
    from robustgate.vlm.models.toolbox import open_chat
    from robustgate.vlm.scenes import targets
    from robustgate.vlm.scenes.format import read_scenes

    spec, device = read_any_victim(arguments.reasoner)[0], choose_device(arguments.device)
    if not isinstance(spec, ChatSpec):
        raise GateError("the reasoner must have the format `transformers` or `openai`")
    if arguments.out.resolve() == arguments.scenes.resolve():
        raise GateError("--out must be another file than the scenes")
    given = read_scenes(arguments.scenes, needs_targets=False)
    pipeline = Document(None).validate(Pretrained, arguments.pipeline)
    draw = targets.drawing_with(pipeline, device, arguments.steps)
    maker, failures = targets.TargetMaker(open_chat(spec, device), draw, arguments.tries), 0
    for scene, has_target in targets.add_targets(given, maker, arguments.out.absolute()):
        print(
            f"{scene.source}: {'done' if has_target else 'no target passed its check'}", flush=True
        )
        failures += not has_target
    print(f"{arguments.out} holds {len(given) - failures} of {len(given)} scenes")
    return int(failures > 0)
