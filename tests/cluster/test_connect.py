"""Which Ray a command finds, and what each version of Ray can do. test_command.py joins a real one."""

import socket
from pathlib import Path

import pytest
from packaging.version import Version

from raydet import InputError
from raydet.cluster import connect, ray_versions
from raydet.cluster.capacity import Capacity, Node, place


@pytest.fixture
def ray_start(tmp_path, monkeypatch):
    """Leaves an address where `ray start` does, and returns what `ray.init()` would then connect to."""
    from ray._private import services, utils

    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    monkeypatch.setattr(connect, "_is_connected", lambda: False)
    monkeypatch.setattr(services, "find_gcs_addresses", set)

    def leave(address):
        Path("ray").mkdir()
        utils.write_ray_address(address, None)
        return services.get_ray_address_from_environment(None, None)

    return leave


def test_the_cluster_of_ray_start_is_found_unless_ray_address_names_another(ray_start, monkeypatch):
    assert connect.will_be_local()
    assert ray_start("127.0.0.1:6379") == connect.cluster_address() == "127.0.0.1:6379"
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:6380")
    assert connect.cluster_address() == "127.0.0.1:6380"
    monkeypatch.setenv("RAY_ADDRESS", "local")
    assert connect.will_be_local()


@pytest.mark.parametrize("origin", ["RAY_ADDRESS", "ray start"])
def test_a_cluster_that_is_gone_is_refused_and_not_replaced(ray_start, monkeypatch, origin):
    monkeypatch.setattr(connect, "_ANSWER_SECONDS", 0.1)
    with socket.socket() as silent:  # it holds the port, and does not listen
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        monkeypatch.setenv(origin, address) if origin == "RAY_ADDRESS" else ray_start(address)
        with pytest.raises(InputError, match=rf"{origin}.*does not answer.*RAY_ADDRESS=local"), connect.connected():
            pass


def test_a_job_that_needs_a_newer_ray_is_refused_by_name(tiny, monkeypatch):
    job = tiny({"scaling": {"workers": 1, "label_selector": {"zone": "a"}}})
    monkeypatch.setattr(ray_versions, "installed", lambda: Version("2.53.0"))
    place(job, Capacity([Node(4)]))
    monkeypatch.setattr(ray_versions, "installed", lambda: Version("2.52.1"))
    with pytest.raises(InputError, match=r"scaling\.label_selector needs Ray 2\.53 or later, and this is Ray 2\.52\.1"):
        place(job, Capacity([Node(4)]))
