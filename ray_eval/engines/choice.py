"""Chooses the engine for a model from the engines' declarations, or says why none will do."""

from collections.abc import Collection, Mapping

from ray_eval.core.errors import InputError
from ray_eval.engines import catalog
from ray_eval.engines.base import Ability, EngineSpec
from ray_eval.engines.declaration import Declaration, Refusal, Request
from ray_eval.spec.engine_options import SERVER

Obstacles = Mapping[str, str]
"""Says, by engine, why its probe found that it cannot run a model here."""


def candidates(request: Request) -> list[Declaration]:
    """Returns the engines that the job allows and that take its model and options, best first."""
    allowed = _allowed(request)
    willing = [engine for engine in allowed if not engine.refusal(request)]
    if not willing:
        raise _refused(request, _refusals(request))
    # An engine with a caveat is the last resort.
    return sorted(willing, key=lambda engine: bool(engine.caveat(request)))


def narrow(request: Request, spec: EngineSpec, needs: Collection[Ability]) -> str:
    """Returns the engine's name if the job alone decides it, and otherwise `auto`."""
    willing = candidates(request)
    if request.format in ("module", SERVER):
        return willing[0].name
    able = [engine for engine in willing if set(needs) <= set(engine.abilities(spec))]
    if able and able[0] is not willing[0]:
        return able[0].name
    return request.engine


def choose(
    request: Request, device: str, installed: Collection[str], obstacles: Obstacles
) -> tuple[Declaration, str]:
    """Returns the first candidate that can run here, and a remark on the choice for the user."""
    passed_over: list[Refusal] = []
    for engine in candidates(request):
        refusal = unavailable(engine, device, installed)
        obstacle = obstacles.get(engine.name)
        # A glob's match is left to fail in its worker, so that the other matches go on.
        is_forced = request.is_match and request.engine == engine.name
        if not refusal and obstacle and not is_forced:
            refusal = Refusal(obstacle, engine.obstacle_cure)
        if not refusal:
            return engine, _remark(request, engine, passed_over)
        passed_over.append(refusal)
    raise _refused(request, passed_over + _refusals(request))


def unavailable(engine: Declaration, device: str, installed: Collection[str]) -> Refusal | None:
    """Says why the engine can run no model at all here."""
    if engine.name not in installed:
        cure = f"Install the extra {engine.name!r}, or use another engine."
        return Refusal(f"{engine.title} is not installed", cure)
    if device not in engine.devices:
        cure = f"Set the device to {' or '.join(engine.devices)}."
        return Refusal(f"{engine.title} does not run on a {device.upper()}", cure)
    return None


def check_able(name: str, spec: EngineSpec, needs: Mapping[Ability, str]) -> None:
    """Refuses an engine that lacks an ability. `needs` says which measure wants each."""
    engine = catalog.declaration(spec)
    for ability, measure in needs.items():
        if ability not in engine.abilities(spec):
            raise InputError(
                f"{name}: {measure} needs {ability.value}, which {engine.ability_cure}"
            )


def _allowed(request: Request) -> list[Declaration]:
    # The job's engine is meant for its models in files, and not for a module or a server.
    if request.format == SERVER:
        return [catalog.named(SERVER)]
    if request.engine == "auto" or request.format == "module":
        return [engine for engine in catalog.engines() if engine.name != SERVER]
    return [catalog.named(request.engine)]


def _refusals(request: Request) -> list[Refusal]:
    """Leaves out the engines for other formats, unless there are only those."""
    allowed = _allowed(request)
    fitting = [engine for engine in allowed if request.format in (None, *engine.formats)]
    refusals = [engine.refusal(request) for engine in fitting or allowed]
    return [refusal for refusal in refusals if refusal]


def _refused(request: Request, refusals: list[Refusal]) -> InputError:
    reasons = ", and ".join(refusal.reason for refusal in refusals)
    cure = next((one for one in refusals if one.is_misspelt), refusals[0]).cure
    return InputError(f"{request.name}: {reasons}. {cure}")


def _remark(request: Request, chosen: Declaration, passed_over: list[Refusal]) -> str:
    """Gives the chosen engine's caveat, or else why `auto` did not take an earlier engine."""
    if chosen.caveat(request):
        return f"; {chosen.caveat(request)}"
    reasons = [refusal.reason for refusal in passed_over]
    allowed = _allowed(request)
    for engine in allowed[: allowed.index(chosen)]:
        refusal = engine.refusal(request)
        if refusal and request.format in engine.formats:
            reasons.append(refusal.reason)
        elif not refusal and engine.caveat(request):
            reasons.append(engine.caveat(request))
    return f", since {', and '.join(reasons)}" if reasons else ""
