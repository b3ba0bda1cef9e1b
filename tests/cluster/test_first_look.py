"""The first look at the images, on real Ray."""

import os
from pathlib import Path

import pytest

from raydet.cluster import first_look
from raydet.data.images import index
from raydet.data.images.hashes import index_images
from raydet.install.installed import code_checksums
from raydet.reporting.console import Screen
from tests.support.drawn import photo, photo_numbers, photos, write_set

pytestmark = [pytest.mark.usefixtures("cluster"), pytest.mark.on_each_ray]


@pytest.fixture
def look(tiny, monkeypatch):
    """Looks at 21 images as if they were very many. Returns how many of them the driver read itself."""
    write_set("a", photos(range(20)) | {"copy.jpg": photo(19)})
    files, here = sorted(str(file.absolute()) for file in Path("a").glob("*.??g")), []
    expected = index_images(files), photo_numbers(files)
    monkeypatch.setenv("RAYDET_CACHE", str(Path("empty").absolute()))
    monkeypatch.setattr(first_look, "_WORTH_RAY_SECONDS", 0)
    monkeypatch.setattr(first_look, "_BATCH_SECONDS", 1e-9)
    monkeypatch.setattr(first_look, "look_at", lambda look, batch: here.extend(batch) or index.look_at(look, batch))

    def run(patience):
        monkeypatch.setattr(first_look, "_PATIENCE_SECONDS", patience)
        with first_look.looking_at_images(tiny({"scaling.workers": 1}), Screen()):
            assert index_images(files).tobytes() == expected[0].tobytes()
            read_here = len(here)
            assert photo_numbers(files) == expected[1]
        return read_here

    return run


def test_the_nodes_give_the_drivers_answers(look):
    assert look(patience=600) == 4  # by which it knew that the rest was worth sending


def test_the_driver_does_what_a_node_with_other_code_must_not(look, monkeypatch):
    monkeypatch.setitem(code_checksums(), "raydet", "another")
    assert look(patience=600) == 21


def test_the_driver_does_not_wait_for_a_full_cluster(look, cluster):
    taken = cluster.util.placement_group([{"CPU": cluster.cluster_resources()["CPU"]}])
    cluster.get(taken.ready())
    try:
        assert look(patience=0.1) == 21
    finally:
        cluster.util.remove_placement_group(taken)


def test_a_node_whose_copy_of_a_file_differs_does_not_answer_for_it():
    photo(0).save("a.png")
    items = [(os.path.abspath("a.png"),)]
    drivers_view = first_look._code_and_file_states(items)
    photo(1).save("a.png")
    with pytest.raises(LookupError):
        first_look._look_on_a_node(repr, items, drivers_view)
