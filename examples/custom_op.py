"""Train and run a model of your own, with a custom op and an autograd function, on two CPU workers."""

import numpy as np
import torch
from torch import nn

import shardwise as sw


@torch.library.custom_op("example::squash", mutates_args=())
def squash(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.tanh(x.numpy(force=True)))  # any code may run here


squash.register_fake(torch.empty_like)
squash.register_autograd(
    lambda context, gradient: gradient * (1 - context.saved_tensors[0] ** 2),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output),
)
sw.register_rule(squash, "... -> ...")  # without a rule, it runs whole on every device


class Round(torch.autograd.Function):
    """To sixteenths, with a gradient that passes straight through."""

    forward = staticmethod(lambda context, x: (x * 16).round() / 16)
    backward = staticmethod(lambda context, gradient: gradient)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 256), nn.Linear(256, 1)

    def forward(self, x):
        return self.down(Round.apply(squash(self.up(x))))


def loss(model, x):
    return nn.functional.mse_loss(model(x), x[:, :1].sin())


model, x = Model(), torch.randn(64, 8)
with sw.Trainer(model, torch.optim.Adam(model.parameters()), "cpu/2", strategy="tp", loss=loss) as trainer:
    losses = [float(trainer.step(x)) for _ in range(30)]
    print(f"the loss fell from {losses[0]:.3f} to {losses[-1]:.3f}", trainer.plan, sep="\n")
    output = trainer(x)
print(f"largest difference from one device: {(output - model(x)).abs().max():.3f}")
