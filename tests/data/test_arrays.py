"""NPZ files, IDX folders and Python objects."""

import gzip
import struct

import numpy as np
import pytest
from tables import HEADER, PRIVATE, load, patients, save, scenario

from fedgd.data import fingerprint
from fedgd.errors import InputError

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(40, 3)), np.arange(40) % 3
IMAGES = RNG.integers(256, size=(40, 6, 5), dtype=np.uint8)
WHOLE = {"test_fraction": 0.0, "clients": {"count": 1}}
RAW = {"scale": "none", "test_fraction": 0.0}


def idx(array):
    return (
        bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + bytes(array)
    )


@pytest.fixture
def folder(tmp_path):
    labels = Y.astype(np.uint8)
    save(tmp_path / "train-images-idx3-ubyte.gz", gzip.compress(idx(IMAGES[:30])))
    save(tmp_path / "train-labels-idx1-ubyte", idx(labels[:30]))
    save(tmp_path / "t10k-images.idx3-ubyte", idx(IMAGES[30:]))
    save(tmp_path / "t10k-labels.idx1-ubyte", idx(labels[30:]))
    return tmp_path


def test_an_idx_folder(folder):
    ours = load(str(folder), clients={"count": 1})
    assert ours.train.x.dtype == np.float32
    assert np.array_equal(ours.train.x[:, 0], IMAGES[:30] / np.float32(255))
    assert np.array_equal(ours.test.y, Y[30:])
    assert ours.facts.shape == (1, 6, 5)
    private = load(str(folder), privacy=PRIVATE).facts
    assert private.labels == tuple("0123456789")
    assert private.row_norm == pytest.approx(30**0.5)


def test_a_cut_off_idx_file(folder):
    save(folder / "t10k-images.idx3-ubyte", idx(IMAGES[30:])[:-1])
    with pytest.raises(InputError, match=r"t10k-images.*cut off"):
        load(str(folder))


def test_npz_files(tmp_path, folder):
    path = tmp_path / "t.npz"
    np.savez(path, x_train=IMAGES[:30], y_train=Y[:30, None], x_test=IMAGES[30:], y_test=Y[30:])
    assert fingerprint(load(path)) == fingerprint(load(str(folder)))
    np.savez(path, X=X, y=Y, client=np.arange(40) // 20)
    ours = load(path, client_column="client", **RAW)
    assert np.array_equal(ours.train.x, X)
    assert ours.facts.clients == ("0", "1")
    np.savez(path, features=X, labels=Y, names=np.array(["a", "b", "c"]))
    named = load(path, target="labels", ignore=["names"])
    assert fingerprint(named) == fingerprint(load((X, Y)))
    np.savez(path, x=X, y=np.array([{}] * 40))
    with pytest.raises(InputError, match="Python objects"):
        load(path)


def test_colour_images_get_their_channels_first():
    images = RNG.integers(256, size=(40, 6, 5, 3), dtype=np.uint8)
    assert np.allclose(load((images, Y), **WHOLE).train.x * 255, images.transpose(0, 3, 1, 2))


def test_float_arrays_keep_their_shape_and_values_unless_given_a_range():
    sequences = RNG.normal(size=(40, 6, 5)).astype(np.float32)
    assert np.array_equal(load((sequences, Y), **WHOLE).train.x, sequences)
    keys = {"privacy": PRIVATE, "categories": {"y": [0, 1, 2]}, **WHOLE}
    assert load((sequences, Y), **keys).facts.row_norm == np.inf
    ranged = load((sequences, Y), ranges={"x": [-1, 1]}, **keys)
    assert np.allclose(ranged.train.x, (sequences.clip(-1, 1) + 1) / 2)
    unit = load((sequences, Y), scale="unit-rows", **keys).train.x.reshape(40, -1).astype(float)
    assert (np.linalg.norm(unit, axis=1) > 1 - 1e-5).all()
    assert (np.linalg.norm(unit, axis=1) <= 1).all()


def test_one_range_for_every_column():
    ours = load((X, Y), privacy=PRIVATE, ranges={"*": [-2, 2]}, positive=[2], **WHOLE)
    assert np.array_equal(ours.train.x, X.clip(-2, 2) / 2)
    assert np.array_equal(ours.train.y, Y == 2)


def test_data_frames_read_like_their_file(tmp_path):
    import pandas as pd

    rows = patients()
    rows[3][1] = rows[8][3] = None
    keys = {"target": "outcome", "client_column": "site"}
    expected = fingerprint(load(save(tmp_path / "t.csv", [HEADER, *rows]), **keys))
    frame = pd.DataFrame(rows, columns=HEADER, index=np.arange(60)[::-1])
    kept = frame.copy()
    for each in (frame, frame.convert_dtypes(), frame.astype({"colour": "category"})):
        assert fingerprint(load(each, **keys)) == expected
    pair = (frame.drop(columns="outcome"), frame["outcome"])
    assert fingerprint(load(pair, client_column="site")) == expected
    by_site = load(dict(list(frame.groupby("site"))), target="outcome", ignore=["site"])
    assert by_site.facts.clients == ("north", "south")
    assert frame.equals(kept)
    assert "<Python DataFrame>" in scenario(frame).model_dump_json()


def test_a_dataset_or_a_pair_for_each_client():
    import torch
    from torch.utils.data import Subset, TensorDataset

    whole = TensorDataset(torch.tensor(X), torch.tensor(Y))
    for source in (
        [Subset(whole, range(15)), Subset(whole, range(15, 40))],
        [(X[:15], Y[:15]), (torch.tensor(X[15:]), Y[15:].tolist())],
        {"a": TensorDataset(*whole[:15]), "b": {"x": X[15:], "y": Y[15:]}},
    ):
        ours = load(source, test=whole, scale="none")
        assert ours.facts.sizes.tolist() == [15, 25]
        assert np.array_equal(ours.train.x, X)
        assert np.array_equal(ours.test.y, Y)


def test_a_flower_partitioner():
    partitioners = pytest.importorskip("flwr_datasets.partitioner")
    import datasets
    from PIL import Image

    pictures = [Image.fromarray(image) for image in IMAGES]
    rows = datasets.Dataset.from_dict({"image": pictures, "label": Y})
    rows = rows.cast_column("label", datasets.ClassLabel(names=["ant", "bee", "cat"]))
    partitioner = partitioners.SizePartitioner([10, 30])
    with pytest.raises(InputError, match=r"partitioner\.dataset"):
        load(partitioner, target="label")
    partitioner.dataset = rows
    ours = load(partitioner, target="label", test=rows)
    assert ours.facts.sizes.tolist() == [10, 30]
    assert ours.facts.labels == ("ant", "bee", "cat")
    assert np.array_equal(ours.train.x[:, 0], IMAGES / np.float32(255))
    assert np.array_equal(ours.train.y, Y)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ((X, Y[1:]), "'y' has 39 rows"),
        ((X, np.eye(3)[Y]), "one-hot"),
        ((np.full((40, 2, 2), np.nan), Y), "row 1.*NaN"),
        ([(X, Y), (X[:, :2], Y)], "client-1 lacks the column 'x2'"),
        ([(IMAGES, Y), (IMAGES / 255, Y)], "uint8.*but float64"),
        ([(X, Y), (X[:0], Y[:0])], "client-1 has no rows"),
        (X, "give data.target"),
        (object(), "must be a path, a DataFrame"),
        ("<Python DataFrame>", "pass it again"),
    ],
)
def test_objects_that_hold_no_usable_rows(source, message):
    with pytest.raises(InputError, match=message):
        load(source)
