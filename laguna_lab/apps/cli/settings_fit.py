"""Which saved settings fit a run. As a flag, one that has no meaning for the model would be an error."""

from contextlib import suppress
from pathlib import Path

from laguna_lab.backends.onnx.export_folder import Export
from laguna_lab.errors import LagunaError
from laguna_lab.weights.container.library import fast_folder, folder_for, is_export
from laguna_lab.weights.container.manifest import Manifest, is_container
from laguna_lab.weights.container.preview import preview_if_reachable
from .flags import Options

NEEDS_SWITCH = {"confidence": "prefetch", "pin": "profile", "mtp_tokens": "speculate"}
OF_THE_EXPERT_CACHE = {"expert_slots", "policy", "pin", "route_bias"}
NOT_ON_A_GPU = {"kv", "cluster", "mtp_tokens"}
DEPEND_ON_THE_SHAPE = {"context", "mtp_tokens", "pin", "route_bias"}  # worth a look at a model on the hub


def fitting(saved: Options, given: Options) -> Options:
    """`saved` without what is at odds with the model, with the `given` flags or with another setting."""
    saved, unfit = dict(saved), set[str]()
    if any(given.get(key) for key in NOT_ON_A_GPU):
        saved.pop("gpu", None)
    if saved and given["model"]:
        with suppress(LagunaError, OSError):  # the command will say what is wrong with the model
            unfit = _unfit_for_model(given["model"], saved, given | saved)
    flags = given | {key: value for key, value in saved.items() if key not in unfit}
    for key, switch in NEEDS_SWITCH.items():
        if flags.get(key) and flags.get(switch) is False:
            unfit.add(key if key in saved else switch)
    if flags.get("gpu"):
        unfit |= NOT_ON_A_GPU
    if not flags.get("cluster") or "cluster" in unfit & saved.keys():
        unfit |= {"stages", "ram"} if "," in saved.get("ram", "") else {"stages"}
    return {key: value for key, value in saved.items() if key not in unfit}


def _unfit_for_model(model: str, saved: Options, flags: Options) -> set[str]:
    """Also takes other models' drives out of `saved`."""
    folder, manifest = folder_for(model, bool(flags.get("fast"))), None
    folder = folder if folder.exists() else folder_for(model)  # a fast container is made from the default one
    if export := Export.read(folder) if is_export(folder) else None:
        manifest, unfit = export.model, {"kv", "cluster", "mtp_tokens"}
        unfit |= {"gpu", "devices", "vram"} if export.target.name == "cpu" else set()
    else:
        unfit = set() if flags.get("gpu") else {"devices", "vram"}
        if is_container(folder):
            manifest = Manifest.read(folder)
        elif saved.keys() & DEPEND_ON_THE_SHAPE:
            with preview_if_reachable(model) as seen:
                manifest = seen.manifest if seen else None
    if manifest and not (export.streams if export else manifest.records):
        unfit |= OF_THE_EXPERT_CACHE | ({"drives"} if export else set())
        unfit |= set() if manifest.fast or fast_folder(model) else {"fast"}
    if manifest and not manifest.spec.mtp:
        unfit.add("mtp_tokens")
    if manifest and saved.get("context", 0) > manifest.spec.max_positions:
        unfit.add("context")
    if "drives" in saved:
        saved["drives"] = [
            each for each in saved["drives"] if manifest and folder.exists() and _may_hold(each, manifest)
        ]
        unfit |= set() if saved["drives"] else {"drives"}
    return unfit


def _may_hold(drive: Path, manifest: Manifest) -> bool:
    """Files that were moved by hand have no manifest beside them."""
    return not is_container(drive) or Manifest.read(drive).name == manifest.name
