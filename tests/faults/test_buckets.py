"""Runs in a bucket, against SeaweedFS's S3 server on the loopback address."""

import asyncio
import shutil
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace

import fsspec
import pytest

import mpdl_jax
from data_pipeline import buckets
from data_pipeline.errors import UserError
from mpdl_jax.settings.loading import with_overrides
from tests.servers import free_port, serving
from tests.toy import CONTEXTS, SHORT, assert_same_run, config_file, finish, start, wait_until


@contextmanager
def proxy(port):
    """To the server. It hangs up while `cut`, and passes on only the head of an upload that has `stall` in it."""
    state = SimpleNamespace(cut=False, stall=None, stalled=False, hangs_up=False, refused=0, port=free_port())

    async def carry(source, target, watched):
        with suppress(OSError):
            while (part := await source.read(2**16)) and not state.cut:
                if watched and state.stall and part.startswith(b"PUT") and state.stall in part:
                    target.write(part.partition(b"\r\n\r\n")[0] + b"\r\n\r\n")
                    state.stalled = True
                    if state.hangs_up:
                        break
                    await source.read()
                    break
                target.write(part)
        state.refused += state.cut
        target.close()

    async def connect(reader, writer):
        back, onward = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(carry(reader, onward, True), carry(back, writer, False))

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(asyncio.start_server(connect, "127.0.0.1", state.port))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    yield state
    loop.call_soon_threadsafe(server.close)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seaweed")
    (folder / "users.json").write_text(
        '{"identities": [{"name": "a", "credentials": [{"accessKey": "a", "secretKey": "b"}], "actions": ["Admin"]}]}'
    )

    def arguments(port):
        others = [
            f"-{part}.port{kind}={free_port()}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")
        ]
        places = [f"-dir={folder}", f"-s3.config={folder}/users.json", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
        small = ["-master.volumeSizeLimitMB=64", "-volume.max=32", "-master.telemetry=false", "-s3.port.iceberg=0"]
        return ["server", "-s3", f"-s3.port={port}", f"-s3.port.grpc={free_port()}", *places, *others, *small]

    with ExitStack() as stack:
        client = stack.enter_context(serving("weed", arguments, "/status"))
        network, patch = (
            stack.enter_context(proxy(client.base_url.port)),
            stack.enter_context(pytest.MonkeyPatch.context()),
        )
        keys = {"ACCESS_KEY_ID": "a", "SECRET_ACCESS_KEY": "b", "MAX_ATTEMPTS": "1"}
        for name, value in (keys | {"ENDPOINT_URL": f"http://127.0.0.1:{network.port}"}).items():
            patch.setenv(f"AWS_{name}", value)
        patch.setenv("NO_PROXY", "127.0.0.1")
        fsspec.filesystem("s3").mkdir("runs")
        yield network


@pytest.fixture
def machine(store, shared_folder, tmp_path, monkeypatch):
    """Moves to a machine with another disk."""

    def move(name):
        monkeypatch.setattr(
            buckets, "cache_folder", lambda _: (tmp_path / name).mkdir(exist_ok=True) or tmp_path / name
        )

    move("first")
    monkeypatch.setattr(buckets, "RETRY_SECONDS", 0.05)
    return move


def test_corpora_a_run_and_its_backup_may_all_be_in_a_bucket(toy, machine, mpdl, tmp_path):
    files, given = fsspec.filesystem("s3", use_listings_cache=False), config_file(tmp_path, toy, SHORT)
    files.put_file(toy.data.transfer[0], "runs/text/pairs.tsv")
    files.put_file(toy.data.dialogue[0], "runs/text/talk/one.tsv")
    options = [given, "--transfer", "s3://runs/text/pairs.tsv", "--dialogue", "s3://runs/text/talk", "--no-eval"]
    mpdl("train", given, "--no-eval", "--out", (tmp_path / "local").as_uri())
    mpdl("train", *options, "--out", "s3://runs/a")
    mpdl("train", *options, "--out", "lost", "--backup", "s3://runs/copy")
    shutil.rmtree("lost")

    machine("second")
    assert "Training is already complete" in mpdl("train", *options, "--out", "lost", "--backup", "s3://runs/copy").err
    mpdl("evaluate", "s3://runs/a")
    mpdl("train", *options, "--init-from", "s3://runs/a", "--steps", 0, "--out", "next")
    assert mpdl_jax.load("s3://runs/a").reply(CONTEXTS[:2]) == mpdl_jax.load("next").reply(CONTEXTS[:2])
    files.get("runs/a", "by hand", recursive=True)
    assert_same_run(tmp_path / "local", tmp_path / "by hand")
    assert (tmp_path / "by hand/report.html").is_file() and "s3://runs/a" in (tmp_path / "next/config.yaml").read_text()
    assert "no run at s3://runs/b" in mpdl("evaluate", "s3://runs/b", code=2).err
    assert "is not a run" in mpdl("train", *options, "--out", "s3://runs/text", code=2).err
    assert "nothing at s3://runs/b" in mpdl("data", "s3://runs/b", "--kind", "text", code=2).err


def test_a_run_outlasts_a_bucket_that_is_out_of_reach(toy, machine, store, tmp_path, capsys):
    def cut_and_mend(row):
        store.cut = 1 <= row["step"] < 4

    config = with_overrides(toy, SHORT | {"machine.save_every": 1})
    local = mpdl_jax.train(config, out="s3://runs/cut", callbacks=[cut_and_mend])
    assert store.refused and "The run goes on" in capsys.readouterr().err
    machine("second")
    assert_same_run(local, copy := buckets.folder_for("s3://runs/cut", ""))
    assert sorted(path.name for path in copy.glob("checkpoints/*")) == ["3", "4"]

    store.cut, refused = True, store.refused
    threading.Thread(target=lambda: (time.sleep(3), setattr(store, "cut", False))).start()
    assert mpdl_jax.load("s3://runs/cut") and store.refused > refused


def test_an_upload_that_breaks_off_leaves_the_earlier_file(machine, store, monkeypatch):
    (folder := buckets.folder_for("s3://runs/log", "")).mkdir()
    (folder / "metrics.jsonl").write_text("first\n")
    buckets.upload(folder)
    (folder / "metrics.jsonl").write_text("first\nsecond\n")
    with monkeypatch.context() as patch, pytest.raises(buckets.OutOfReach):
        for name, value in {"stall": b"metrics.jsonl", "hangs_up": True, "stalled": False}.items():
            patch.setattr(store, name, value)
        patch.setattr(buckets, "PATIENCE_SECONDS", 0)
        buckets.upload(folder)
    assert fsspec.filesystem("s3").cat_file("runs/log/metrics.jsonl") == b"first\n"


def test_a_job_stops_once_another_has_taken_over_and_a_missing_bucket_is_named(machine, mpdl):
    (first := buckets.folder_for("s3://runs/one", "")).mkdir()
    buckets.upload(first, take_over=True)
    fsspec.filesystem("s3").pipe_file(f"runs/one/{buckets.WRITER}", b"another")
    (first / "metrics.jsonl").write_text("late\n")
    with pytest.raises(UserError, match="taken over"):
        buckets.upload(first)
    assert not buckets.folder_for("s3://runs/one", "").exists()
    assert [path.read_text() for path in first.parent.glob("unsent-*/*")] == ["late\n"]
    buckets.try_place("s3://runs/new")
    assert "Cannot use s3://x/new" in mpdl("check", "--out", "s3://x/new", code=2).err


def test_two_processes_are_killed_in_mid_save_lose_their_disks_and_end_as_an_unbroken_run(
    toy, machine, store, tmp_path
):
    given = config_file(
        tmp_path, toy, SHORT | {"machine.save_every": 1, "machine.shard_state": True, "training.steps": 5}
    )

    def cluster(out, disk):
        peers = ["--coordinator", f"localhost:{free_port()}", "--processes", 2, "--no-eval", "--out", out]
        return [
            start("train", given, *peers, "--process-id", n, env={"MPDL_CACHE_DIR": str(tmp_path / f"{disk}{n}")})
            for n in range(2)
        ]

    store.stall, killed = b"checkpoints/3/optimizer", cluster("s3://runs/pod", "lost")
    wait_until(lambda: store.stalled, killed[0])
    for process in killed:
        process.kill()
        process.communicate()
    store.stall, files = None, fsspec.filesystem("s3", use_listings_cache=False)
    assert files.find("runs/pod/checkpoints/3") and not files.exists("runs/pod/checkpoints/3/checksums.json")
    assert "Resuming after step 2" in [finish(process)[1] for process in cluster("s3://runs/pod", "new")][::-1].pop()
    list(map(finish, cluster(tmp_path / "unbroken", "shared")))
    assert_same_run(tmp_path / "unbroken", buckets.folder_for("s3://runs/pod", ""))
    # By their files, since SeaweedFS lists an emptied folder until it gets round to removing it.
    assert {name.split("/")[3] for name in files.find("runs/pod/checkpoints")} == {"4", "5"}
