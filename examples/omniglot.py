"""One-shot learning: names characters of alphabets that it has never seen, from one example each.

It learns from the five alphabets of Omniglot's images_background_small1 (Lake, Salakhutdinov and
Tenenbaum, 2015), and is scored on the three that only images_background_small2 has.
"""

import argparse
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image

import fastnn as nn
from fastnn.augment import Augmenter
from fastnn.distance import knn
from fastnn.sampling import ClassBatches

SIDE, DRAWERS, WAYS = 32, 20, 20
BATCH_SIZE = 128


def read_drawing(file):
    """Ink as 1 on 0, centred, and scaled by its spread, with its proportions partly evened out."""
    ink = ~np.asarray(Image.open(file).convert("1"))
    points = np.argwhere(ink)[:, ::-1] + 0.5
    spread = points.std(axis=0)
    reach, centre = 2.5 * np.sqrt(spread * spread.max()), points.mean(axis=0) + len(ink)
    padded = Image.fromarray(np.pad(ink, len(ink)).astype(np.float32))
    box = (*(centre - reach), *(centre + reach))
    return np.asarray(padded.resize((SIDE, SIDE), Image.Resampling.BILINEAR, box))


def read_alphabets(path):
    """Each alphabet's name, and its drawings as (characters, drawers, height, width)."""
    alphabets = {}
    with zipfile.ZipFile(path) as archive:
        for name in sorted(archive.namelist()):
            if name.endswith(".png") and not name.startswith("__MACOSX"):
                drawing = read_drawing(archive.open(name))
                alphabets.setdefault(name.split("/")[-3], []).append(drawing)
    return {name: np.reshape(x, (-1, DRAWERS, SIDE, SIDE)) for name, x in alphabets.items()}


def orientations(x):
    """The four quarter turns of each image, and their mirror images."""
    return [np.rot90(side, turns, (-2, -1)) for side in (x, x[..., ::-1]) for turns in range(4)]


def block(filters, size=3, stride=1, pool=False):
    convolution = nn.Conv2D(filters, size, stride, "same", bias=False)
    return [convolution, *([nn.MaxPool2D(2)] if pool else []), nn.BatchNorm(), nn.ReLU()]


def learn(alphabets, epochs):
    """The convolutions of a net trained on triplets. Its head fits the known classes too well."""
    characters = np.concatenate(orientations(np.concatenate(list(alphabets.values()))))
    x, y = characters.reshape(-1, SIDE, SIDE), np.repeat(np.arange(len(characters)), DRAWERS)

    layers = [*block(32, 5, stride=2), *block(48, pool=True), *block(96), *block(96, pool=True)]
    body = nn.MultiLayerNet([*layers, *block(128), nn.Flatten()], insize=(SIDE, SIDE, 1))
    net = nn.MultiLayerNet([body, nn.Dense(128, bias=False), nn.BatchNorm(), nn.L2Normalize()])
    schedule = nn.OneCycle(6e-3, steps=epochs * len(x) // BATCH_SIZE)
    nn.train(
        net,
        nn.TripletCost(margin=0.3, mining="hard"),
        x,
        y,
        epochs,
        BATCH_SIZE,
        batch_fn=ClassBatches(per_class=4),
        optimizer=nn.Adam(schedule, weight_decay=0.1),
        augment=Augmenter(rotate=20, shift=0.08, zoom=0.2),
    )
    return body


def embed(net, drawings):
    """The net has learnt all eight orientations, so each gives another opinion."""
    views = orientations(np.reshape(drawings, (-1, SIDE, SIDE)))
    return np.hstack([nn.predict(net, view) for view in views])


def errors(examples, queries, answers):
    return np.mean(knn(queries, examples, 1, "cosine")[1][:, 0] != answers)


def held_out_errors(net, alphabets, trials=400):
    """As in the official runs: up to 20 characters of one alphabet, each by two drawers."""
    rng, rates = np.random.default_rng(0), []
    for drawings in alphabets.values():
        vectors = embed(net, drawings).reshape(len(drawings), DRAWERS, -1)
        for _ in range(trials):
            chosen, (one, other) = (
                rng.permutation(len(vectors))[:WAYS],
                rng.permutation(DRAWERS)[:2],
            )
            rates.append(errors(vectors[chosen, one], vectors[chosen, other], range(len(chosen))))
    return np.mean(rates)


def official_errors(net, path):
    rates = []
    with zipfile.ZipFile(path) as archive:
        for run in range(1, 21):
            files = archive.read(f"run{run:02}/class_labels.txt").decode().split()
            queries, matches = files[0::2], files[1::2]
            examples, answers = np.unique(matches, return_inverse=True)
            known, asked = (
                embed(net, [read_drawing(archive.open(name)) for name in names])
                for names in (examples, queries)
            )
            rates.append(errors(known, asked, answers))
    return np.mean(rates)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds those two .zip files and all_runs.zip")
    parser.add_argument("--epochs", type=int, default=18)
    parser.add_argument("--no-runs", action="store_true", help="skip the official runs, to tune")
    options = parser.parse_args()
    names = ("images_background_small1", "images_background_small2", "all_runs")
    small1, small2, runs = paths = [options.folder / f"{name}.zip" for name in names]
    if missing := [path.name for path in paths if not path.is_file()]:
        parser.error(f"{options.folder} lacks {', '.join(missing)}")

    nn.seed(0)
    known = read_alphabets(small1)
    net = learn(known, options.epochs)
    unseen = {name: x for name, x in read_alphabets(small2).items() if name not in known}
    print(f"errors on {', '.join(unseen)}: {held_out_errors(net, unseen):.1%}")
    if not options.no_runs:
        print(f"errors on the 20 official runs: {official_errors(net, runs):.2%}")


if __name__ == "__main__":
    main()
