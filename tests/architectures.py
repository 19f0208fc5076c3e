"""Six small networks for colour images of 32×32, of the kinds that people export to ONNX."""

import warnings

import torch
from onnxruntime import quantization
from torch import nn
from torch.nn import functional

SHAPE = (3, 32, 32)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Excitation(nn.Sequential):
    def __init__(self, width, gate):
        narrow = [nn.Conv2d(width, width // 4, 1), nn.ReLU(), nn.Conv2d(width // 4, width, 1)]
        super().__init__(nn.AdaptiveAvgPool2d(1), *narrow, gate)

    def forward(self, x):
        return x * super().forward(x)


class Branches(nn.ModuleList):
    def forward(self, x):
        """Joins the branches, and shuffles their channels as ShuffleNet does."""
        joined = torch.cat([f(part) for f, part in zip(self, x.chunk(2, 1), strict=True)], 1)
        count, channels, height, width = joined.shape
        return joined.view(count, 2, channels // 2, height, width).transpose(1, 2).flatten(1, 2)


class ChannelsLast(nn.Sequential):
    def forward(self, x):
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        heads = self.qkv(x).view(*x.shape[:2], 3, 4, -1).permute(2, 0, 3, 1, 4).unbind()
        return self.out(functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


class VisionTransformer(nn.Module):
    def __init__(self, classes=10, width=48):
        super().__init__()
        self.patches = nn.Conv2d(3, width, 8, 8)
        self.token = nn.Parameter(torch.zeros(1, 1, width))
        self.places = nn.Parameter(torch.randn(1, 17, width) / 10)
        self.blocks = nn.Sequential()
        for _ in range(2):
            self.blocks.append(Residual(nn.LayerNorm(width), Attention(width)))
            self.blocks.append(Residual(*perceptron(width)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, classes))

    def forward(self, x):
        tokens = [
            self.token.expand(x.shape[0], -1, -1),
            self.patches(2 * x - 1).flatten(2).transpose(1, 2),
        ]
        return self.head(self.blocks(torch.cat(tokens, 1) + self.places)[:, 0])


def perceptron(width):
    return nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)


def unit(inputs, outputs, kernel=3, stride=1, groups=1, activation=nn.ReLU):
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation())


def head(width, classes):
    return nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.1), nn.Linear(width, classes)


def cnn(classes=10):
    first = nn.Conv2d(3, 8, 5), nn.ReLU(), nn.MaxPool2d(3, 2, ceil_mode=True)
    second = nn.Conv2d(8, 16, 5), nn.Tanh(), nn.AvgPool2d(2)
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(400, classes))


def resnet(classes=10):
    stem = unit(3, 16, 5, 2), nn.MaxPool2d(3, 2, 1)
    blocks = [Residual(unit(w, w), unit(w, w, activation=nn.Identity)) for w in (16, 32)]
    middle = blocks[0], nn.ReLU(), unit(16, 32, 3, 2), blocks[1], nn.ReLU()
    return nn.Sequential(*stem, *middle, *head(32, classes))


def mobilenet(classes=10):
    def block(activation, gate):
        wide = unit(16, 32, 1, activation=activation), unit(32, 32, 3, 1, 32, activation)
        return Residual(*wide, Excitation(32, gate), unit(32, 16, 1, activation=nn.Identity))

    blocks = block(nn.Hardswish, nn.Hardsigmoid()), block(nn.SiLU, nn.Sigmoid())
    stem = unit(3, 16, 5, 4, activation=nn.ReLU6)
    return nn.Sequential(stem, *blocks, unit(16, 48, 1, 2), *head(48, classes))


def shufflenet(classes=10):
    stem = nn.ReflectionPad2d(1), nn.Conv2d(3, 16, 5, 4), nn.GroupNorm(4, 16), nn.LeakyReLU()
    blocks = [Branches([nn.AvgPool2d(3, 1, 1), unit(w, 3 * w)]) for w in (8, 16)]
    return nn.Sequential(*stem, blocks[0], nn.MaxPool2d(2), blocks[1], *head(64, classes))


def convnext(classes=10):
    def block():
        return Residual(nn.Conv2d(24, 24, 5, padding=2, groups=24), ChannelsLast(*perceptron(24)))

    stem = nn.Conv2d(3, 24, 4, 4), ChannelsLast(nn.LayerNorm(24))
    return nn.Sequential(*stem, block(), nn.Conv2d(24, 24, 2, 2), block(), *head(24, classes))


ARCHITECTURES = {
    "cnn": cnn,
    "resnet": resnet,
    "mobilenet": mobilenet,
    "shufflenet": shufflenet,
    "convnext": convnext,
    "vit": VisionTransformer,
}


def export(network, path, x, *, dynamo=False, free_batch=True, **options):
    """Write `network` with one of PyTorch's two exporters, for images like x."""
    if free_batch and dynamo:
        options["dynamic_shapes"] = [{0: torch.export.Dim("batch", max=2**20)}]
    elif free_batch:
        options["dynamic_axes"] = {"images": {0: "batch"}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network.eval(),
            (x,),
            path,
            input_names=["images"],
            dynamo=dynamo,
            verbose=False,
            **options,
        )
    return path


class _Calibration(quantization.CalibrationDataReader):
    def __init__(self, x):
        self.batches = iter([{"images": x.numpy()}])

    def get_next(self):
        return next(self.batches, None)


def quantise(source, form, x, **options):
    """A copy of the file `source` in 8 bits. `form` is dynamic, QDQ or QOperator."""
    path, unsigned = source.with_stem(f"{source.stem}-{form}"), quantization.QuantType.QUInt8
    if form == "dynamic":
        quantization.quantize_dynamic(source, path, weight_type=unsigned, **options)
    else:
        # Seven bits keep processors without VNNI from overflowing.
        options |= {"quant_format": quantization.QuantFormat[form], "reduce_range": True}
        quantization.quantize_static(
            source, path, _Calibration(x), activation_type=unsigned, **options
        )
    return path
