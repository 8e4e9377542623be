"""Training steps, inference, and the memory of training."""

import io
import sys
from functools import partial

import numpy as np

import fastnn as nn
from bench import models
from bench.row import Row, Work

RATE, MOMENTUM = 0.01, 0.9


def problem(model, samples):
    nn.seed(0)
    net, rng = model(), np.random.default_rng(0)
    x = rng.standard_normal((samples, *net.insize()), np.float32)
    return net, x, rng.integers(net.outsize()[0], size=samples)


# Each side's answer is its loss on the first batch, before and after a step on it.


def our_optimizer(adam):
    return nn.Adam() if adam else nn.SGD(RATE, MOMENTUM)


def train_fastnn(model, batch, steps, answer=True, adam=False):
    net, x, y = problem(model, batch * steps)
    options = {"batch_size": batch, "optimizer": our_optimizer(adam), "progress": False}
    train = partial(nn.train, net, nn.CategoricalCrossEntropyCost(), **options)
    losses = train(x[:batch], y[:batch], epochs=2)["loss"] if answer else 0
    return Work(lambda: train(x, y), losses, steps)


def stepping(step, x, y, batch, steps, answer=True):
    batches = [
        (x[i * batch : (i + 1) * batch], y[i * batch : (i + 1) * batch]) for i in range(steps)
    ]
    losses = [float(step(*batches[0])) for _ in range(2)] if answer else 0
    return Work(lambda: [float(step(*pair)) for pair in batches], losses, steps)


def train_by_hand(model, batch, steps):
    net, x, y = problem(model, batch * steps)
    net.optimizer, cost = our_optimizer(adam=False), nn.CategoricalCrossEntropyCost()

    def step(inputs, labels):
        out, saved = net.forward(inputs)
        net.gradientupdate(net.backprop(saved, cost.gradient(out, labels))[0])
        return cost.compute(out, labels)

    return stepping(step, x, y, batch, steps)


def train_torch(model, batch, steps, answer=True, compiled=False, adam=False):
    import torch

    from bench.peers.pytorch import to_tensor, to_torch

    net, x, y = problem(model, batch * steps)
    module = torch.compile(to_torch(net)) if compiled else to_torch(net)
    rule = torch.optim.Adam if adam else partial(torch.optim.SGD, lr=RATE, momentum=MOMENTUM)
    optimizer = rule(module.parameters(), fused=True)

    def step(inputs, labels):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(module(inputs), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return stepping(step, to_tensor(x), to_tensor(y), batch, steps, answer)


def train_tensorflow(model, batch, steps):
    import keras
    import tensorflow as tf

    from bench.peers.keras import to_keras

    net, x, y = problem(model, batch * steps)
    module, optimizer = to_keras(net), keras.optimizers.SGD(RATE, MOMENTUM)

    @tf.function
    def step(inputs, labels):
        with tf.GradientTape() as tape:
            out = module(inputs, training=True)
            loss = tf.reduce_mean(keras.losses.sparse_categorical_crossentropy(labels, out))
        optimizer.apply(tape.gradient(loss, module.trainable_variables), module.trainable_variables)
        return loss

    return stepping(step, tf.constant(x), tf.constant(y), batch, steps)


def settled(model, batch):
    """With batch norm's statistics fitted, so that the output depends on the input."""
    net, x, y = problem(model, max(batch, 4))
    nn.train(net, nn.CategoricalCrossEntropyCost(), x, y, optimizer=nn.SGD(0), progress=False)
    nn.release_memory()
    return net, x[:batch]


def inferring(compute):
    return Work(compute, np.asarray(compute()).ravel()[:1000])


def infer_fastnn(model, batch):
    net, x = settled(model, batch)
    return inferring(lambda: net.compute(x))


def torch_module(model, batch):
    import torch

    from bench.peers.pytorch import to_tensor, to_torch

    net, x = settled(model, batch)
    return torch.nn.Sequential(to_torch(net), torch.nn.Softmax(1)).eval(), to_tensor(x)


def infer_torch(model, batch):
    import torch

    module, x = torch_module(model, batch)
    return inferring(torch.inference_mode()(lambda: module(x)))


def onnx_model(model, batch):
    """With a fixed batch size and a channels-first input, as these runtimes like it."""
    import torch

    module, x = torch_module(model, batch)
    file = io.BytesIO()
    torch.onnx.export(module, (x.contiguous(),), file, input_names=["x"], dynamo=False)
    return file.getvalue(), x.contiguous().numpy()


def infer_onnxruntime(model, batch):
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    graph, x = onnx_model(model, batch)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = nn.get_num_threads()
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    return inferring(lambda: session.run(None, {"x": x})[0])


def infer_openvino(model, batch):
    sys.modules["openvino_telemetry"] = None  # OpenVINO falls back to a stub that sends nothing
    import openvino

    graph, x = onnx_model(model, batch)
    core = openvino.Core()
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": nn.get_num_threads()}
    request = core.compile_model(core.read_model(graph), "CPU", options).create_infer_request()
    return inferring(lambda: request.infer([x], share_inputs=True)[0])


def flops(model):
    """Of one sample's convolutions and dense layers; and of the first alone."""
    counts = [m.layer._flops() for m in model()._program().members if m.layer._kernel_names]
    return sum(counts), counts[0]


def training_rows(name, title, model, batch, steps, must, goal):
    """The row itself, and the same with Adam and by hand, beside PyTorch alone."""
    total, first = flops(model)  # nobody needs the gradient by the first layer's input

    def row(suffix, title, sides, must=None, goal=None):
        libraries = {library: partial(side, model, batch, steps) for library, side in sides.items()}
        return Row(name + suffix, title, libraries, must, goal, batch * (3 * total - first))

    with_adam = {
        library: partial(TRAINERS[library], adam=True) for library in ("fastnn", "PyTorch")
    }
    return [
        row("", f"Train step, {title}", TRAINERS, must, goal),
        row("a", f"{name} with Adam", with_adam),
        row(
            "h", f"{name} in a hand-written loop", {"fastnn": train_by_hand, "PyTorch": train_torch}
        ),
    ]


def inference_row(name, title, model, batch, must, goal):
    libraries = {library: partial(side, model, batch) for library, side in INFERRERS.items()}
    title = f"Inference, {title}, batch {batch}"
    return Row(name, title, libraries, must, goal, batch * flops(model)[0])


TRAINERS = {
    "fastnn": train_fastnn,
    "PyTorch": train_torch,
    "torch.compile": partial(train_torch, compiled=True),
    "TensorFlow": train_tensorflow,
}
INFERRERS = {
    "fastnn": infer_fastnn,
    "ONNX Runtime": infer_onnxruntime,
    "OpenVINO": infer_openvino,
    "PyTorch": infer_torch,
}
ROWS = [
    *training_rows("T1", "small Xception, 64 x 32x32x3", models.small_xception, 64, 4, 2, 3),
    *training_rows("T2", "full Xception, 8 x 299x299x3", models.full_xception, 8, 1, 1.5, 2),
    *training_rows("T3", "VGG-6, 64 x 32x32x3", models.vgg6, 64, 2, 1.6, 2.5),
    *training_rows("T4", "LeNet, 64 x 28x28x1", models.lenet, 64, 30, 1.7, 2.3),
    *training_rows("T5", "MLP 784-256-128-10, batch 64", models.mlp, 64, 100, 2, 3.5),
    inference_row("I1", "small Xception", models.small_xception, 1, 1.2, 1.8),
    inference_row("I2", "small Xception", models.small_xception, 64, 1.2, 1.5),
    inference_row("I3", "full Xception", models.full_xception, 1, 1.1, 1.3),
    inference_row("I4", "VGG-6", models.vgg6, 64, 1.5, 2.5),
    Row(
        "M1",
        "Growth of peak memory over three T2 steps",
        {
            "fastnn": partial(train_fastnn, models.full_xception, 8, 3, answer=False),
            "PyTorch": partial(train_torch, models.full_xception, 8, 3, answer=False),
        },
        must=1.7,
        goal=3,
        memory=True,
    ),
]
