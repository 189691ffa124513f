"""The head of a spectral-normalised neural Gaussian process (Liu et al. 2023).

[CLS] → dense layer of bounded spectral norm → tanh → layer norm → random Fourier features → logits.
As in Fortuna, which the DAC paper used, only that dense layer is normalised, and the Laplace
covariance is the Gaussian-likelihood one, (ridge × I + ΦᵀΦ)⁻¹.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional

from calibrant.models.recipe import SngpSettings


def bounded(weight: Tensor, norm: Tensor, bound: float) -> Tensor:
    """Only ever scales down. torch's own spectral norm always divides."""
    return weight * (bound / norm).clamp(max=1.0)


def mean_field(logits: Tensor, variance: Tensor, factor: float) -> Tensor:
    return logits / (1 + factor * variance[..., None]).sqrt()


class SngpHead(nn.Module):
    direction: Tensor
    frequencies: Tensor
    phases: Tensor
    covariance: Tensor

    def __init__(self, width: int, classes: int, settings: SngpSettings) -> None:
        super().__init__()
        self.settings = settings
        count = settings.random_features
        self.dense = nn.Linear(width, width)
        self.dropout = nn.Dropout(0.1)
        self.output = nn.Linear(count, classes, bias=False)
        self.register_buffer("direction", functional.normalize(torch.randn(width), dim=0))
        self.register_buffer("frequencies", torch.randn(width, count) * settings.feature_scale / math.sqrt(width))
        self.register_buffer("phases", torch.rand(count) * 2 * math.pi)
        self.register_buffer("covariance", torch.eye(count) / settings.ridge)

    def forward(self, first: Tensor) -> Tensor:
        # Cosines of large arguments do not survive 16 bits.
        with torch.autocast(first.device.type, enabled=False):
            features = self.features(first.float())
            logits: Tensor = self.output(features)
            if self.training:
                return logits
            return mean_field(logits, self.variance(features), self.settings.mean_field_factor)

    def features(self, first: Tensor) -> Tensor:
        hidden = self.dropout(torch.tanh(functional.linear(first, self._weight(), self.dense.bias)))
        return torch.cos(functional.layer_norm(hidden, hidden.shape[-1:]) @ self.frequencies + self.phases)

    def variance(self, features: Tensor) -> Tensor:
        unit = self._unit(features)
        return ((unit @ self.covariance) * unit).sum(-1).clamp(min=0)

    @torch.no_grad()
    def power_iteration(self) -> None:
        """Once per optimizer step, so that the number of micro-batches does not matter."""
        weight = self.dense.weight
        self.direction.copy_(functional.normalize(weight.T @ (weight @ self.direction), dim=0))

    @torch.no_grad()
    def finish(self, training_states: Iterable[Tensor]) -> None:
        """Fixes the dense layer under its bound exactly, and fits the covariance."""
        self.eval()
        weight = self.dense.weight
        weight.copy_(bounded(weight, torch.linalg.matrix_norm(weight, 2), self.settings.spectral_bound))
        precision = self.settings.ridge * torch.eye(len(self.phases), dtype=torch.float64, device=weight.device)
        for first in training_states:
            unit = self._unit(self.features(first.float())).double()
            precision += unit.T @ unit
        self.covariance.copy_(torch.linalg.inv(precision))

    def _weight(self) -> Tensor:
        weight = self.dense.weight
        if not self.training:
            return weight
        return bounded(weight, (weight @ self.direction).norm(), self.settings.spectral_bound)

    def _unit(self, features: Tensor) -> Tensor:
        # The output layer learns on unscaled cosines, which suit the encoder's learning rate;
        # the kernel needs features of about unit length.
        return features * math.sqrt(2 / len(self.phases))
