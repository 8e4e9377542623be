"""`save` and `load`: round trips, users' nets, failing disks, and files that are not sound."""

import copy
import errno
import json
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from own_nets import Affine, StatefulAffine
from processes import python
from reference import assert_close, randomize
from states import batch_of, changed, take_step
from zoo import NETS, tuned, xception

import fastnn as nn
from fastnn import load, save
from fastnn._arrays import arrays_in, each
from fastnn._builtin import Builtin
from fastnn._files import read_file, write_file
from fastnn._program import nets_in
from fastnn.augment import Augmenter

FIXTURES = Path(__file__).parent / "fixtures"
IMAGES = np.random.default_rng(0).integers(256, size=(4, 18, 16, 3), dtype=np.uint8)
REFUSED = r"^cannot load .*modèle\.safetensors: "


@pytest.fixture
def path(tmp_path):
    return tmp_path / "modèle.safetensors"


def kinds_in(nets):
    return {type(inner) for net in nets for _, inner in nets_in(net)}


def test_the_zoo_holds_every_built_in_net():
    exported = [getattr(nn, name) for name in nn.__all__]
    built_in = {kind for kind in exported if isinstance(kind, type) and issubclass(kind, Builtin)}
    assert kinds_in(make() for make in NETS.values()) == built_in


@pytest.mark.parametrize("name", NETS)
def test_a_loaded_net_computes_and_trains_as_the_saved_one(name, path):
    net = randomize(NETS[name]())
    save(net, path)
    loaded, x = load(str(path)), batch_of(net.insize(), 3)
    assert type(loaded) is type(net) and repr(loaded) == repr(net)
    each(np.testing.assert_array_equal, loaded.compute(x), net.compute(x))
    for twin in (net, loaded):
        nn.seed(1)
        take_step(twin)
        take_step(twin)
    assert not changed(loaded.state(), net.state())


def test_other_programs_read_the_file_and_saving_repeats_it(path):
    net = xception()
    save(net, path)
    assert not changed(safetensors.numpy.load_file(path), net.state())
    first = path.read_bytes()
    save(load(path), path)
    assert path.read_bytes() == first


def test_loading_leaves_the_random_stream_alone(path):
    save(xception(), path)
    nn.seed(3)
    expected = tuned().state()
    nn.seed(3)
    load(path)
    assert not changed(tuned().state(), expected)


def test_the_deepest_nesting(path):
    net = nn.Dense(2, insize=2)
    for _ in range(100):
        net = nn.MultiLayerNet([net])
    save(net, path)
    assert not changed(load(path).state(), net.state())


def test_a_users_schedule_costs_a_warning_and_not_the_weights(path):
    net = tuned()
    net[1].optimizer = nn.SGD(lambda step: 0.1)
    with pytest.warns(UserWarning, match=r"without 1\.optimizer"):
        save(net, path)
    assert load(path)[1].optimizer is None and not changed(load(path).state(), net.state())


def with_preprocessing():
    net, augment = xception(), Augmenter(resize=(12, 15), preprocess="densenet", rotate=5)
    cost = nn.CategoricalCrossEntropyCost()
    nn.train(net, cost, IMAGES, [0, 1, 2, 0], augment=augment, progress=False)
    return net


def test_preprocessing_travels_with_the_net_and_with_its_lower_layers(path):
    save(net := with_preprocessing(), path)
    for loaded in (load(path), load(path, into=xception())):
        np.testing.assert_array_equal(nn.predict(loaded, IMAGES), nn.predict(net, IMAGES))
        np.testing.assert_array_equal(nn.predict(loaded[0], IMAGES), nn.predict(net[0], IMAGES))
    save(plain := xception(), path)
    x = IMAGES[:, :15, :12]
    np.testing.assert_array_equal(nn.predict(load(path, into=net), x), plain.compute(x))


def test_a_file_of_format_version_1():
    """Never write these files again: every release must open them as they are."""
    net = load(FIXTURES / "version1.safetensors")
    samples = safetensors.numpy.load_file(FIXTURES / "version1-samples.safetensors")
    inputs = iter(samples[f"input {i}"] for i in range(len(samples)))
    outputs = arrays_in(nn.predict(net, each(lambda _: next(inputs), net.insize())))
    for i, y in enumerate(outputs):
        assert_close(y, samples[f"output {i}"], 1e-4)
    assert len(kinds_in([net])) == 32
    assert net[0][1].optimizer == tuned()[1].optimizer and net[0].n_parameters == 26


# Users' nets.


class Subclass(nn.Dense):
    pass


def with_own_net(stride=1, width=2):
    own = StatefulAffine(4, width)
    own.weight = np.asfortranarray(own.weight)
    return nn.MultiLayerNet([nn.Conv2D(4, 3, stride), nn.Flatten(), own], (3, 3, 1))


@pytest.mark.parametrize(
    "make", [with_own_net, lambda: StatefulAffine(2, 3), lambda: Subclass(2, insize=3)]
)
def test_a_users_net_loads_into_one_that_the_user_builds(make, path):
    net, other = make(), make()
    take_step(net)
    save(net, path)
    with pytest.raises(ValueError, match=REFUSED + r".* is a \w+, which is not built in.*into=net"):
        load(path)
    assert load(path, into=other) is other and not changed(other.state(), net.state())
    take_step(other)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: with_own_net(stride=2), r"layer 0 has stride=\[1, 1\] in the file"),
        (lambda: with_own_net(width=3), r"outsize=\(2,\) in the file, but outsize=\(3,\)"),
        (tuned, "children=3"),
    ],
)
def test_another_architecture_is_refused_and_left_alone(make, message, path):
    save(with_own_net(), path)
    other = make()
    before = other.state()
    with pytest.raises(ValueError, match=REFUSED + ".*" + message):
        load(path, into=other)
    assert not changed(before, other.state())


def test_loading_into_a_net_keeps_its_training_options(path):
    save(tuned(), path)
    other = tuned()
    other[3].rate, other[1].optimizer = 0.5, None
    assert load(path, into=other)[3].rate == 0.5 and other[1].optimizer is None


def test_what_cannot_be_saved(path):
    for arguments, message in [
        ((nn.MultiLayerNet([Affine(2, 2)]), path), "Affine to have state"),
        ((nn.Dense(2), path), "no input size"),
        ((path, tuned()), "net must be a net"),
        ((tuned(), None), "PathLike"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            save(*arguments)
    assert not list(path.parent.iterdir())


# The file system.


def test_a_full_disk_leaves_the_earlier_file(path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    save(net := tuned(), path)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*modèle"):
        save(xception(), path)
    assert not changed(load(path).state(), net.state()) and list(path.parent.iterdir()) == [path]


def test_a_kill_in_the_middle_of_a_write_leaves_the_earlier_file(path):
    code = """
import resource, signal, sys, fastnn as nn
net = nn.Dense(300, insize=300)
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
nn.save(net, sys.argv[1])
"""
    save(net := tuned(), path)
    assert not python("-c", code, path, succeeds=False)
    assert not changed(load(path).state(), net.state())


def test_links_and_permissions_are_kept(path):
    save(xception(), path)
    path.chmod(0o640)
    (link := path.with_name("latest")).symlink_to(path.name)
    save(tuned(), link)
    assert link.is_symlink() and len(load(path)) == 5 and path.stat().st_mode & 0o777 == 0o640


def test_missing_files_and_folders_raise_as_usual(path):
    with pytest.raises(FileNotFoundError, match="modèle"):
        load(path)
    with pytest.raises(FileNotFoundError, match=r"modèle\.safetensors/net'"):
        save(tuned(), path / "net")
    path.mkdir()
    for call in (load, lambda path: save(tuned(), path)):
        with pytest.raises(IsADirectoryError):
            call(path)


# Files that are not sound.


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """A file's bytes, content and arrays, and a path for its damaged forms."""
    path = tmp_path_factory.mktemp("damage") / "modèle.safetensors"
    save(
        nn.ParallelNet([NETS[name]() for name in ("tuned", "patch towers", "CNN", "siamese")]), path
    )
    return path, path.read_bytes(), *read_file(path)


@settings(max_examples=150)
@given(data=st.data())
def test_damaged_bytes_are_found_or_harmless(sound, data):
    path, whole, content, arrays = sound
    start = data.draw(st.integers(0, len(whole) - 1))
    patch = data.draw(st.binary(max_size=3) | st.sampled_from([b"1", b"9", b"[", b"-"]))
    rest = data.draw(st.sampled_from([start + len(patch)] * 3 + [start, len(whole)]))
    path.write_bytes(whole[:start] + patch + whole[rest:])
    try:
        net = load(path)
    except ValueError as error:
        assert str(path) in str(error)
    else:
        assert not changed(net.state(), arrays) and read_file(path)[0] == content


def places_in(data):
    for key in data if isinstance(data, dict) else range(len(data)):
        yield data, key
        if isinstance(data[key], (dict, list)):
            yield from places_in(data[key])


ODD_VALUES = [None, True, 0, -1, 3, 10**5, 10**9, 10**400, 0.5, np.nan, "", "same", [], {}, [[]]]
ODD_VALUES += [
    [10**5] * 2,
    "train",
    "save",
    "Dense",
    "SiameseNet",
    "AbstractNet",
    "SGD",
    "Callback",
]


@settings(max_examples=120)
@given(st.randoms(use_true_random=True))
def test_any_false_description_gives_a_net_or_names_the_file(sound, rng):
    path, _, content, arrays = sound
    content = copy.deepcopy(content)
    holder, key = rng.choice(list(places_in(content)))
    if rng.random() < 0.2:
        del holder[key]
    else:
        holder[key] = rng.choice(ODD_VALUES)
    write_file(path, content, arrays)
    try:
        net = load(path)
    except ValueError as error:
        assert str(path) in str(error)
    else:
        each(lambda y: y[1], net.compute(batch_of(net.insize(), 2)))


def node(kind, insize=(2,), outsize=(2,), children=(), **options):
    sizes = {"insize": insize, "outsize": outsize}
    return {"kind": kind, "options": options, **sizes, "children": children}


def wrapped(depth, kind, **options):
    return (
        node(kind, children=[wrapped(depth - 1, kind, **options)], **options)
        if depth
        else node("ReLU")
    )


@pytest.mark.parametrize(
    ("description", "message"),
    [
        (node("Dense", [20_000], [20_000], units=20_000), "no array 'weight'"),
        (node("Perceptron", n_in=20_000, n_out=20_000), "no array 'weight'"),
        (node("BatchNorm", [10**8], [10**8]), "no array 'gamma'"),
        (node("Conv2D", [1, 1], filters=1, kernel_size=20_000, padding="same"), "no array"),
        (wrapped(101, "MultiLayerNet"), "nest over 100"),
        (wrapped(9, "SiameseNet", n=10**5), "SiameseNet takes a group"),
        (node("ReLU", outsize=[3]), "sizes that the file states"),
        (node("ReLU"), "'spare' has no place"),
        (node("os.system"), "does not have"),
        (node("save"), "does not have"),
        (node("ReLU", optimizer=node("Dense", units=10**5)), "a Dense for an option"),
    ],
)
def test_false_claims_are_refused_before_they_cost_memory(description, message, path):
    write_file(path, {"net": description}, {"spare": np.zeros(1)})
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=REFUSED + ".*" + message):
            load(path)
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


def foreign(header=None):
    return safetensors.numpy.save({"weight": np.zeros(2)}, header and {"fastnn": header})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no safetensors file"),
        (b"\x80\x04cos\nsystem\n" * 9, "no safetensors file"),
        (b"\xff" * 64, "no safetensors file"),
        (foreign(), "fastnn did not write it"),
        (foreign(json.dumps({"version": 2})), "format version 2"),
        (foreign("[" * 100_000), "malformed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_foreign_files(content, message, path):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=REFUSED + ".*" + message):
        load(path)
