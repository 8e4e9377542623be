"""Trains a small Xception on scikit-learn's 8x8 images of handwritten digits."""

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import fastnn as nn

EPOCHS, BATCH_SIZE = 15, 32

digits = load_digits()
x, x_test, y, y_test = train_test_split(digits.images / 16, digits.target, random_state=0)

nn.seed(0)
net = nn.XceptionNet(
    input_shape=(8, 8, 1),
    n_classes=10,
    entry_flow=(("conv", 32, False), ("sconv_pool", 64, 64)),
    middle_flow_repeat=2,
    exit_flow=(("sconv_pool", 64, 128), ("sconv", 192)),
)
cost = nn.CategoricalCrossEntropyCost(label_smoothing=0.1)
schedule = nn.OneCycle(5e-3, steps=EPOCHS * len(x) // BATCH_SIZE)
nn.train(net, cost, x, y, EPOCHS, BATCH_SIZE, optimizer=nn.Adam(schedule), metrics=["accuracy"])

scores = nn.evaluate(net, cost, x_test, y_test, metrics=["accuracy"])
print(f"test accuracy: {scores['accuracy']:.2%}")
