"""A real S3 server on loopback: SeaweedFS, from conda-forge."""

import os
import shutil
import subprocess
import urllib.error
import urllib.request

import psutil
import pytest
from pyarrow import fs

from ray_eval.core.files import _filesystem
from tests.conftest import REPOSITORY
from tests.support.nodes import end, free_port
from tests.support.processes import wait_until

SECRET = "not-to-be-seen-anywhere"


def _program():
    prefix = REPOSITORY / ".tools" / "seaweedfs"
    if not (prefix / "bin" / "weed").exists():
        installer = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
        if not installer:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(
                "the S3 server needs micromamba or conda"
            )
        channel = ["--override-channels", "--channel", "conda-forge"]
        subprocess.run(
            [installer, "create", "--yes", "--quiet", "--prefix", prefix, *channel, "seaweedfs"],
            check=True,
        )
    return prefix / "bin" / "weed"


class Server:
    def __init__(self, folder):
        _filesystem.cache_clear()  # which may hold the address of an earlier server
        self.folder, self.process = folder, None
        self.ports = {
            f"{part}.port{kind}": free_port()
            for part in ("master", "volume", "filer", "s3")
            for kind in ("", ".grpc")
        }
        self.environment = {
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": "us-east-1",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.ports['s3.port']}",
        }

    def start(self):
        line = [
            _program(),
            "server",
            f"-dir={self.folder}",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-s3",
        ]
        line += ["-s3.port.iceberg=0", "-master.volumeSizeLimitMB=256", "-volume.max=40"]
        line += [f"-{name}={port}" for name, port in self.ports.items()]
        with (self.folder / "log").open("a") as log:
            self.process = psutil.Popen(
                line, env=os.environ | self.environment, cwd=self.folder, stdout=log, stderr=log
            )
        wait_until(self._answers)
        self.files.create_dir("bucket")

    def stop(self):
        end(self.process)

    @property
    def files(self):
        endpoint = self.environment["AWS_ENDPOINT_URL"]
        return fs.S3FileSystem(
            access_key="tester",
            secret_key=SECRET,
            region="us-east-1",
            endpoint_override=endpoint,
            allow_bucket_creation=True,
            allow_delayed_open=True,  # one request for a small file, not three
        )

    def upload(self, folder, path):
        files = self.files
        for file in folder.iterdir():
            with files.open_output_stream(f"bucket/{path}/{file.name}") as upload:
                upload.write(file.read_bytes())
        return f"s3://bucket/{path}"

    def _answers(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        try:
            return urllib.request.urlopen(self.environment["AWS_ENDPOINT_URL"], timeout=5)
        except OSError as error:
            return isinstance(error, urllib.error.HTTPError)
