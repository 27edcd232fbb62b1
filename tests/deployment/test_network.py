"""A real server and real sites, in processes of their own, over mutual TLS on loopback."""

import json
import queue
import signal
import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import grpc
import numpy as np
import pytest
import torch
from helpers import COMMAND, free_port, processes, wait_until, weights_of

import unswayed as us
from unswayed.deployment import authority, wire
from unswayed.deployment.kits import read_kit
from unswayed.deployment.layout import Layout
from unswayed.deployment.link import open_stream
from unswayed.deployment.wire import Kind
from unswayed.experiment.join import Site
from unswayed.experiment.settings import JoinSettings
from unswayed.experiment.settings.parsing import flag


class Network:
    def __init__(self, folder, start, sites, data="digits", honest=None):
        self.folder, self.start, self.data, self.port = folder, start, data, free_port()
        self.address = f"localhost:{self.port}"
        authority.create(folder / "kits", ["localhost"], list(sites))
        honest = honest or sites
        for name, shard in zip(
            honest, us.partition(us.load_data(data).train, len(honest)), strict=True
        ):
            x, y = shard.tensors()
            np.savez(folder / f"{name}.npz", x=x, y=y)

    def serve(self, options):
        fixed = f"serve --kit kits/server --port {self.port} --out run --eval-every 5"
        return self.start(*COMMAND, *fixed.split(), "--data", self.data, *options.split())

    def join(self, name, options=""):
        line = (
            f"join --kit kits/{name} --server {self.address} --data {name}.npz --wait 120 {options}"
        )
        return self.start(*COMMAND, *line.split())

    def kit(self, name):
        return read_kit(self.folder / "kits" / name, "site")

    def read(self, name):
        path = self.folder / "run" / name
        return path.read_text() if path.exists() else ""

    def rounds(self):
        return 5 * self.read("metrics.jsonl").count("\n")

    def advance(self, rounds):
        target = self.rounds() + rounds
        wait_until(lambda: self.rounds() >= target)

    def finished(self, server):
        assert server.wait(180) == 0, server.output()
        assert "Traceback" not in server.output()
        result = json.loads(self.read("result.json"))
        return result, {client["name"]: client for client in result["clients"]}


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "localhost,127.0.0.1")
    with processes(tmp_path) as start:
        yield start


@pytest.mark.parametrize("data", ["digits", "mnist"])
def test_five_sites_match_the_simulator(request, tmp_path, start, data):
    options = {"rounds": 30, "seed": 0}
    if data == "mnist":
        data = request.getfixturevalue("shared") / "data/mnist"
    else:
        options |= {"epsilon": 0.1, "steps": 2, "search_start": "uniform", "attack": "fgsm"}
    network = Network(tmp_path, start, "abcde", data)
    sites = [network.join(name, f"--out final-{name}") for name in "abcde"]  # Before the server.
    result, clients = network.finished(
        network.serve(" ".join(f"{flag(k)} {v}" for k, v in options.items()))
    )
    simulated = us.run("simulate", data=data, clients=5, out=tmp_path / "simulated", **options)
    torch.testing.assert_close(
        weights_of(tmp_path / "run"), weights_of(tmp_path / "simulated"), atol=2e-4, rtol=0
    )
    assert result["accuracy"] == pytest.approx(simulated["accuracy"], abs=0.003)
    assert [site.wait(60) for site in sites] == [0] * 5
    assert not any(client["dropped"] for client in clients.values())
    torch.testing.assert_close(weights_of(tmp_path / "final-a"), weights_of(tmp_path / "run"))


def test_the_run_outlives_killed_hung_and_doubled_sites_and_a_killed_server(tmp_path, start):
    network = Network(tmp_path, start, "abcd")
    options = "--rounds 1000000 --deadline 2 --checkpoint-seconds 0.5"
    server, sites = network.serve(options), {name: network.join(name) for name in "abcd"}

    def logged(text, times=1):
        wait_until(lambda: network.read("events.log").count(text) >= times)

    network.advance(10)
    sites["d"].send_signal(signal.SIGSTOP)
    logged("d dropped: late")
    began = time.monotonic()
    network.advance(30)
    assert time.monotonic() - began < 20  # Thirty deadlines would take 60 s.
    sites["d"].send_signal(signal.SIGCONT)
    logged("d counted again")

    sites["c"].kill()
    logged("c dropped: not connected")
    network.advance(10)
    assert (tmp_path / "kits/c/momentum.pt").exists()
    sites["c"] = network.join("c")
    logged("c counted again")

    first, sites["b"] = sites["b"], network.join("b")
    assert first.wait(60) == 1 and "a newer process is using this kit" in first.output()

    server.kill(), server.wait()
    reached, logged_before = network.rounds(), len(network.read("events.log"))
    server = network.serve(f"{options} --resume")
    wait_until(lambda: network.read("events.log")[logged_before:].count("connected") >= 4)
    assert network.rounds() > reached / 2
    wait_until(lambda: network.rounds() > max(reached, 200) + 20)

    authority.change_sites(tmp_path / "kits", [], ["a"])
    assert sites["a"].wait(60) == 1 and "revoked" in sites["a"].output()
    network.advance(10)
    server.terminate()
    assert server.wait(60) == 130
    assert json.loads(network.read("metrics.jsonl").splitlines()[-1])["accuracy"] > 0.9


def misbehave(network, name, reply, stop):
    """Answer every round with `reply(round, size)`, and dial again when cut off."""
    end = time.monotonic() + 180
    while not stop.wait(0.1) and time.monotonic() < end:
        outbox = queue.SimpleQueue()
        frames = (frame for message in iter(outbox.get, None) for frame in message)
        channel, incoming = open_stream(network.kit(name), network.address, frames, name)
        with suppress(grpc.RpcError), channel:
            for frame in map(wire.decode, incoming):
                if frame.kind is Kind.FINAL:
                    stop.set()
                    break
                if frame.kind is Kind.MODEL:
                    outbox.put(reply(frame.round, frame.total))
        outbox.put(None)


def update(round, size, value=0.0):
    return list(wire.encode(Kind.UPDATE, round, np.full(size // 4, value, np.float32).tobytes()))


FAULTS = {
    "nan": (lambda round, size: update(round, size, np.nan), "not finite"),
    "short": (lambda round, size: update(round, size - 4), "wrong size"),
    "tenfold": (lambda round, size: update(round, 10 * size), "wrong size"),
    "flood": (
        lambda round, size: wire.encode(Kind.UPDATE, round, np.zeros(1 << 30, np.uint8).data),
        "wrong size",
    ),
    "giant": (lambda round, size: [bytes(5 << 20)], "not connected"),
    "noise": (lambda round, size: [b"\xff" * 99], "malformed message"),
    "stale": (lambda round, size: update(round + 1, size), "stale or duplicate reply"),
    "twice": (lambda round, size: 2 * update(round, size), "stale or duplicate reply"),
}


def peak_megabytes(process):
    return int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


@pytest.mark.parametrize("names", [list(FAULTS)[i : i + 2] for i in range(0, 8, 2)], ids="-".join)
def test_bad_replies_cost_only_their_own_votes(tmp_path, start, names):
    network, stop = Network(tmp_path, start, [*"abc", *names], honest="abc"), threading.Event()
    server = network.serve("--rounds 250 --deadline 2")
    for name in "abc":
        network.join(name)
    wait_until(lambda: network.read("events.log").count("connected") == 3)
    before = peak_megabytes(server)
    threads = [
        threading.Thread(target=misbehave, args=(network, name, FAULTS[name][0], stop))
        for name in names
    ]
    try:
        for thread in threads:
            thread.start()
        wait_until(lambda: network.rounds() >= 200)
        assert peak_megabytes(server) < before + 200
        result, clients = network.finished(server)
    finally:
        stop.set(), server.kill()
        for thread in threads:
            thread.join()
    assert result["accuracy"] > 0.9 and not any(clients[name]["dropped"] for name in "abc")
    for name in names:
        assert FAULTS[name][1] in clients[name]["reasons"]
        assert f"{name} dropped" in network.read("events.log")


def test_strangers_are_refused_and_no_round_is_played_without_a_quorum(tmp_path, start):
    network = Network(tmp_path, start, "abc")
    authority.create(tmp_path / "other", ["localhost"], ["a"])
    authority.change_sites(tmp_path / "kits", ["d"], ["c"])
    server, own = network.serve("--roster-wait 15 --quorum-wait 2"), network.kit("a")
    wait_until(lambda: "Listening" in network.read("events.log"))

    def first_message(kit):
        channel, incoming = open_stream(kit, network.address, iter(()), "test")
        with channel:
            return wire.next_frame(incoming).kind

    assert first_message(own) is first_message(network.kit("d")) is Kind.SETUP
    stranger, as_server = (
        read_kit(tmp_path / "other/a", "site"),
        read_kit(tmp_path / "kits/server", "server"),
    )
    for kit in (
        replace(own, key=None, certificate=None),
        replace(stranger, authority=own.authority),
        as_server,
        network.kit("c"),
    ):
        with pytest.raises(grpc.RpcError):
            first_message(kit)
    with pytest.raises(us.UnswayedError, match="not the one that this kit trusts"):
        us.run("join", kit=tmp_path / "other/a", server=network.address, data="digits", wait=5)
    assert server.wait(60) == 1 and "needs 2 replies" in server.output()
    assert network.read("events.log").count("connected") == 2


def test_a_site_runs_no_code_that_only_the_server_named_and_keeps_its_momentum(
    digits_run, tmp_path
):
    setup = json.loads((digits_run / "model.json").read_text())
    setup |= {
        "settings": {},
        "number": 0,
        "run": "r",
        "signature": Layout(us.load(digits_run)).signature,
    }
    settings = JoinSettings(data="digits", state=str(tmp_path))
    for change in (
        {"blueprint": {**setup["blueprint"], "name": "plugins:tiny"}},
        {"settings": {"objective": "plugins:squared_error"}},
    ):
        with pytest.raises(us.UnswayedError, match="name it yourself"):
            Site(settings).prepare(setup | change)
    before, after = Site(settings), Site(settings)
    before.prepare(setup), before.answer(0), before.save()
    after.prepare(setup), after.weights.copy_(before.weights), after.fixed.copy_(before.fixed)
    assert after.answer(1).equal(before.answer(1)) and after.answer(1).equal(before.answer(1))


def test_kits_are_private_and_never_replaced(tmp_path):
    authority.create(tmp_path, ["localhost", "127.0.0.1"], ["a"])
    assert all(key.stat().st_mode & 0o077 == 0 for key in tmp_path.glob("*/key.pem"))
    with pytest.raises(us.UnswayedError, match="not empty"):
        authority.create(tmp_path, ["localhost"], ["b"])
    with pytest.raises(us.UnswayedError, match="taken"):
        authority.change_sites(tmp_path, ["A"], [])
