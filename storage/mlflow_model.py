"""An exported calibrator as an MLflow model. Logged models name this module, so it must keep its name.

It is served with calibrant-runtime too, so what only logging needs is imported there.
"""

import os
import tempfile
import warnings
from dataclasses import asdict, fields
from importlib.metadata import version
from pathlib import Path
from types import NoneType
from typing import TYPE_CHECKING, Any, get_args

from calibrant.deploy.runtime.llm import LLM
from calibrant.deploy.runtime.manifest import Manifest
from calibrant.deploy.runtime.predictor import Prediction, Predictor
from calibrant.deploy.runtime.wheel import LLM_REQUIREMENTS, write_wheel
from calibrant.errors import RunError, one_line, without_secrets

if TYPE_CHECKING:
    from calibrant.storage.store import Store

# What decides an ONNX model's outputs. A served model gets the releases that it was certified with.
_PINNED = ("onnxruntime", "tokenizers")


def log_model(store: "Store", folder: Path) -> tuple[str, str]:
    """Returns the tracking URI and the model's."""
    try:
        return _log(store, folder)
    except Exception as error:  # MLflow raises its own errors, SQLAlchemy's and its HTTP client's
        raise RunError(f"MLflow did not take the model ({one_line(error, 120)}); check MLFLOW_TRACKING_URI") from error


def _log(store: "Store", folder: Path) -> tuple[str, str]:
    import mlflow
    from filelock import FileLock

    from calibrant.storage.mlflow_mirror import experiment_for, local_uri, open_client

    tracking = os.environ.get("MLFLOW_TRACKING_URI") or local_uri(store)
    with FileLock(store.work / "mlflow.lock"), tempfile.TemporaryDirectory() as scratch:
        experiment = experiment_for(open_client(store), store, "exports")
        mlflow.set_tracking_uri(tracking)
        with mlflow.start_run(experiment_id=experiment, run_name=folder.name), warnings.catch_warnings():
            # An example would be a user's message.
            warnings.filterwarnings("ignore", ".*An input example was not provided")
            logged = mlflow.pyfunc.log_model(
                name="calibrant",
                loader_module=__name__,
                data_path=str(folder),
                signature=_signature(),
                **_environment(folder, Path(scratch)),
            )
    return without_secrets(tracking), logged.model_uri


def _signature() -> Any:
    """Of the answers alone. MLflow enforces a schema of inputs, and none lets both a list of texts and a table pass."""
    from mlflow.models import ModelSignature
    from mlflow.types.schema import Array, ColSpec, DataType, Object, Property, Schema

    text, number, flag = DataType.string, DataType.double, DataType.boolean
    neighbour = Object([Property("row", DataType.long), Property("label", text), Property("text", text, False)])
    kinds: dict[str, Any] = {"label": text, "confidence": number, "distance": number, "decision": text}
    kinds |= {"nearest": Array(neighbour), "in_scope": number, "options": Array(text), "certified": flag}
    kinds |= {"unreadable": flag, "export": text, "down": text}
    columns: list[Any] = [
        ColSpec(kinds[each.name], each.name, NoneType not in get_args(each.type)) for each in fields(Prediction)
    ]
    return ModelSignature(outputs=Schema(columns))


def _environment(folder: Path, scratch: Path) -> dict[str, Any]:
    """calibrant is never listed by name, under which a package index could serve a stranger's package."""
    if (manifest := Manifest.read(folder)).needs_torch(folder):
        return {"pip_requirements": ["mlflow"]}
    wheel, pins = write_wheel(scratch), [f"{name}=={version(name)}" for name in _PINNED]
    if manifest.answerer and any(each.name == LLM for each in manifest.answerer.walk()):
        pins += LLM_REQUIREMENTS
    # MLflow copies these to code/, and installs from within the model's folder.
    return {"code_paths": [str(wheel)], "pip_requirements": ["mlflow", f"code/{wheel.name}", *pins]}


class _Served:
    def __init__(self, folder: str) -> None:
        self._predictor = Predictor(Path(folder).resolve())

    def predict(self, given: Any, params: dict[str, Any] | None = None) -> list[dict[str, Any]]:
        """Takes a text, or whatever `Predictor.predict` does: a list of texts, or a table with the column `text`."""
        texts = given.tolist() if hasattr(given, "tolist") else given
        predictions = self._predictor.predict([texts] if isinstance(texts, str) else texts)
        return [asdict(prediction) for prediction in predictions]


def _load_pyfunc(path: str) -> _Served:
    return _Served(path)
