"""A team's Prefect and MLflow, for real, behind TLS and passwords."""

import shutil
import ssl
import subprocess
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
from helpers import FIGURES, command, running, sql, wait_until

from calibrant.errors import InputError, RunError
from calibrant.flows.launch import run_suite
from calibrant.flows.servers.services import free_port
from calibrant.storage.mlflow_mirror import open_client
from calibrant.storage.store import Store
from calibrant.suites.loading import parse_suite

pytestmark = pytest.mark.slow
PASSWORD, WRONG = "a-password-of-the-team", "a-mistyped-password"


@pytest.fixture
def team(tmp_path):
    folder = tmp_path / "team"
    folder.mkdir()
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    subject = "-subj", "/CN=127.0.0.1", "-addext", "subjectAltName=IP:127.0.0.1"
    request = "openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", certificate
    subprocess.run([*request, *subject], check=True, capture_output=True)
    tls, ports = ["--ssl-keyfile", str(key), "--ssl-certfile", str(certificate)], (free_port(), free_port())
    env = {
        "PREFECT_HOME": str(folder),
        "PREFECT_SERVER_API_AUTH_STRING": f"admin:{PASSWORD}",
        "PREFECT_SERVER_UI_ENABLED": "false",
        "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
        "MLFLOW_AUTH_ADMIN_PASSWORD": PASSWORD,
        "MLFLOW_FLASK_SERVER_SECRET_KEY": "any",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    commands = {
        "uvicorn": ["--factory", "prefect.server.api.server:create_app", *tls],
        "mlflow": ["server", "--app-name", "basic-auth", "--workers", 1, "--uvicorn-opts", " ".join(tls)],
    }
    prefect, mlflow = f"https://127.0.0.1:{ports[0]}/api", f"https://127.0.0.1:{ports[1]}"
    with ExitStack() as stack:
        options = {"env": env, "cwd": folder, "log": folder / "log"}
        servers = [
            stack.enter_context(running(*arguments, "--port", port, module=module, **options))
            for (module, arguments), port in zip(commands.items(), ports, strict=True)
        ]
        trusting = ssl.create_default_context(cafile=certificate)
        client = stack.enter_context(httpx.Client(verify=trusting, auth=("admin", PASSWORD), timeout=60))

        def are_up():
            assert all(server.poll() is None for server in servers), (folder / "log").read_text()
            try:
                return all(client.get(f"{url}/health").is_success for url in (prefect, mlflow))
            except httpx.TransportError:
                return False

        wait_until(are_up, 400, 1)
        yield prefect, mlflow, str(certificate), client


def test_refusals_are_one_line_and_a_profile_gets_in(team, finished, tmp_path, monkeypatch):
    prefect, mlflow, certificate, client = team
    store = Store(shutil.copytree(finished.store, tmp_path / "store"))
    suite = parse_suite(finished.content, Path.cwd(), "suite")
    shutil.rmtree(min(store.root.glob("artifacts/cell/*")))
    with monkeypatch.context() as patch:
        patch.setenv("PREFECT_API_URL", prefect.replace("//", f"//admin:{WRONG}@"))
        patch.setenv("MLFLOW_TRACKING_URI", mlflow.replace("//", f"//admin:{WRONG}@"))
        # These would take the place of the file that each tool is given.
        for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
            patch.delenv(name, raising=False)
        for remedies in (("SSL_CERT_FILE", "SERVER_CERT_PATH"), ("AUTH_STRING", "USERNAME")):
            with pytest.raises(InputError, match=f"set PREFECT_API_{remedies[0]}") as by_prefect:
                run_suite(suite, store)
            with pytest.raises(RunError, match=f"set MLFLOW_TRACKING_{remedies[1]}") as by_mlflow:
                open_client(store)
            assert not any(part in f"{by_prefect.value}{by_mlflow.value}" for part in (WRONG, "\n"))
            patch.setenv("PREFECT_API_SSL_CERT_FILE", certificate)
            patch.setenv("MLFLOW_TRACKING_SERVER_CERT_PATH", certificate)

    (tmp_path / "profiles.toml").write_text(f"""active = "team"
        [profiles.team]
        PREFECT_API_URL = "{prefect}"
        PREFECT_UI_URL = "{prefect.removesuffix("api")}ui"
        PREFECT_API_AUTH_STRING = "admin:{PASSWORD}"
        PREFECT_API_SSL_CERT_FILE = "{certificate}"
    """)
    env = {"PREFECT_HOME": str(tmp_path), "MLFLOW_TRACKING_URI": mlflow.replace("//", f"//admin:{PASSWORD}@")}
    env["MLFLOW_TRACKING_SERVER_CERT_PATH"] = certificate
    out, err = command("run", finished.suite, "--store", store.root, env=env)
    assert "/ui\n" in err and "warning: MLflow" not in err and sql(store.root, FIGURES) == finished.figures
    for kind in ("flow_runs", "task_runs"):
        assert [run["state_type"] for run in client.post(f"{prefect}/{kind}/filter").json()] == ["COMPLETED"]
    mirrored = client.post(f"{mlflow}/api/2.0/mlflow/runs/search", json={"experiment_ids": ["1"]})
    assert len(mirrored.json()["runs"]) == 5
    written = [out, err, mirrored.text, client.post(f"{prefect}/logs/filter").text, str(sql(store.root, "FROM runs"))]
    written += [path.read_text("latin-1") for path in store.root.rglob("*") if path.is_file()]
    assert not any(PASSWORD in text or WRONG in text for text in written)
