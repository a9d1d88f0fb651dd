import torch

from repmaf.ensembles.refitting import fit_regularization_path


def test_fit_regularizes_weight_of_low_variance_feature():
    torch.manual_seed(0)
    targets = torch.arange(200) % 2
    features = torch.stack([targets + torch.randn(200), 1 + 1e-6 * torch.randn(200)], dim=1)
    for weight, _ in fit_regularization_path(features, targets, 2):
        assert weight[:, 1].abs().max() < weight[:, 0].abs().min()
