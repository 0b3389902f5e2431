"""What TensorBoard's two real loaders show, while they watch a run and when they start later."""

import random
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime

import grpc
import pytest
import tensorboard_data_server
from pyarrow.fs import LocalFileSystem
from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.context import RequestContext
from tensorboard.data import grpc_provider
from tensorboard.summary.writer.record_writer import RecordWriter

from ray_eval.core.files import Location
from ray_eval.report.trackers import event_files
from ray_eval.report.trackers.event_files import EventFiles
from ray_eval.report.trackers.points import Point
from tests.support.processes import wait_until


def curves_in(provider):
    runs = provider.read_scalars(
        RequestContext(), experiment_id="", plugin_name="scalars", downsample=1000
    )
    curves = runs.get("run", {})
    return {tag: [(one.step, one.value) for one in points] for tag, points in curves.items()}


@contextmanager
def python_loader(folder):
    multiplexer = plugin_event_multiplexer.EventMultiplexer()
    provider = data_provider.MultiplexerDataProvider(multiplexer, str(folder))

    def read():
        multiplexer.AddRunsFromDirectory(str(folder)).Reload()
        return curves_in(provider)

    yield read


@contextmanager
def default_loader(folder):
    port = folder / f"port-{random.random()}"
    command = [tensorboard_data_server.server_binary(), f"--logdir={folder}", "--host=127.0.0.1"]
    with subprocess.Popen([*command, "--port=0", f"--port-file={port}", "--reload=1"]) as server:
        try:
            wait_until(lambda: port.exists() and port.read_text().endswith("\n"))
            address = f"127.0.0.1:{port.read_text().strip()}"
            with grpc.insecure_channel(address) as channel:
                provider = grpc_provider.GrpcDataProvider(address, grpc_provider.make_stub(channel))
                yield lambda: curves_in(provider)
        finally:
            server.terminate()


@pytest.fixture
def check(tmp_path):
    def check(**expected):
        with python_loader(tmp_path) as python, default_loader(tmp_path) as default:
            assert python() == expected
            wait_until(lambda: default() == expected)

    return check


@pytest.fixture
def files(tmp_path):
    return EventFiles(Location(f"{tmp_path}/run"))


def point(step, **values):
    return Point(step, datetime.now(UTC), values)


def write_plainly(file, step, **values):
    """Writes a file with one event, as another program does and as earlier releases did."""
    file.parent.mkdir(exist_ok=True)
    scalars = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
    events = Event(file_version="brain.Event:2"), Event(step=step, summary=Summary(value=scalars))
    with file.open("wb") as opened:
        for event in events:
            RecordWriter(opened).write(event.SerializeToString())


def count(folder):
    return len(list(folder.rglob("*tfevents*")))


def test_late_repeated_and_withdrawn_points_while_tensorboard_watches(tmp_path, files, check):
    other = EventFiles(Location(f"{tmp_path}/run"))
    with ExitStack() as stack:
        loaders = [stack.enter_context(one(tmp_path)) for one in (python_loader, default_loader)]

        def shows(**expected):
            assert loaders[0]() == expected
            wait_until(lambda: loaders[1]() == expected)

        files.change([point(2, a=2), point(4, a=4)])
        other.change([point(3, b=3), point(5, a=5, b=5)])
        shows(a=[(2, 2), (4, 4), (5, 5)], b=[(3, 3), (5, 5)])
        files.change([point(1, a=1), point(4, a=40)])
        shows(a=[(1, 1), (2, 2), (4, 40), (5, 5)], b=[(3, 3), (5, 5)])
        other.change(removed=[point(4, a=0), point(5, a=0)])
        shows(a=[(1, 1), (2, 2)], b=[(3, 3), (5, 5)])
    files.change([point(0, a=0)])
    check(a=[(0, 0), (1, 1), (2, 2)], b=[(3, 3), (5, 5)])
    assert count(tmp_path) == 1


def test_writers_at_once_and_in_any_order_lose_no_point(tmp_path, check):
    def write(tag):
        own = EventFiles(Location(f"{tmp_path}/run"))
        for step in random.Random(tag).sample(range(12), 12):
            own.change([point(step, **{tag: step})])

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(write, "abc"))
    check(**{tag: [(step, step) for step in range(12)] for tag in "abc"})


def test_points_in_order_are_written_once(tmp_path, files):
    sizes = []
    for step in range(1, 20):
        files.change([point(step, a=1)])
        sizes.append(next(tmp_path.rglob("*tfevents*")).stat().st_size)
    assert sizes == list(range(sizes[0], sizes[-1] + 1, sizes[1] - sizes[0]))


def test_the_files_of_an_earlier_release_become_one_in_order(tmp_path, files, check):
    for number, step in enumerate([2, 3, 1, 3]):
        name = f"events.out.tfevents.100000000{number}.000000.ray-eval"
        write_plainly(tmp_path / "run" / name, step, a=number)
    expected = [(1, 2), (2, 0), (3, 3), (4, 4)]
    with python_loader(tmp_path) as watching:
        watching()
        files.change([point(4, a=4)])
        assert watching() == {"a": expected}
    check(a=expected)
    assert count(tmp_path) == 1


@pytest.mark.parametrize("damage", [lambda end: end[:9], lambda end: bytes(len(end))])
def test_a_write_that_a_crash_cut_short_costs_no_other_point(tmp_path, files, check, damage):
    files.change([point(1, a=1), point(2, a=2)])
    (file,) = tmp_path.rglob("*tfevents*")
    content = file.read_bytes()
    file.write_bytes(content[:-20] + damage(content[-20:]))
    for step in 3, 4:
        EventFiles(Location(f"{tmp_path}/run")).change([point(step, a=step)])
    check(a=[(1, 1), (3, 3), (4, 4)])


def test_another_programs_curves_in_the_folder_stay(tmp_path, files):
    write_plainly(tmp_path / "run/events.out.tfevents.1000000000.trainer", 9, loss=9)
    for step in 2, 1:
        files.change([point(step, a=step)])
    with python_loader(tmp_path) as python, default_loader(tmp_path) as default:
        assert python()["loss"] == [(9, 9)]
        wait_until(lambda: default() == {"loss": [(9, 9)], "a": [(1, 1), (2, 2)]})


def test_where_nothing_can_be_appended_files_are_merged(tmp_path, files, check, monkeypatch):
    monkeypatch.setattr(Location, "is_local", False)
    monkeypatch.setattr(Location, "path", property(lambda location: location.url))
    monkeypatch.setattr(Location, "filesystem", LocalFileSystem())
    monkeypatch.setattr(event_files, "_FILES_IN_A_BUCKET", 3)
    (tmp_path / "run").mkdir()
    for step in 1, 2, 5, 6, 3, 7, 8, 4, 9:
        files.change([point(step, a=step)])
        assert count(tmp_path) <= 4
    check(a=[(step, step) for step in range(1, 10)])
