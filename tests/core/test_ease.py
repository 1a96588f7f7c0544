import math

import pytest
import torch

from detr2proj.core.attention.functional import merge_heads
from detr2proj.core.boxes import SigmoidBoxCoder
from detr2proj.core.ease import Ease, compute_relations
from detr2proj.core.structures import Predictions, QueryGroup
from detr2proj.ops import attention
from tests.support.models import build_small_model, generate_images, generate_targets, perturb_parameters

# IoU(A, B) = 1/3, IoU(B, C) = 1/2 and IoU(A, C) = 1/5. D is a denoising query with the same box as A.
#   x: A from 0.1 to 0.5, B from 0.3 to 0.7, C from 0.4 to 0.6, all with the same height.
BOXES = torch.tensor([[[0.3, 0.5, 0.4, 0.2], [0.5, 0.5, 0.4, 0.2], [0.5, 0.5, 0.2, 0.2], [0.3, 0.5, 0.4, 0.2]]])
LOGITS = torch.tensor([[[2.0, -3.0], [-3.0, 1.0], [0.0, -1.0], [9.0, 9.0]]])  # scores: A > B > C
CODER = SigmoidBoxCoder()
GROUPS = (QueryGroup("", slice(0, 3)), QueryGroup("dn", slice(3, 4)))


def compute_sigmoid(x):
    return 1 / (1 + math.exp(-x))


def build_example_modulation(renormalise=False):
    """One head, with MLP(r) = 1 - 6 relu(r) + 3 relu(-r) for both the self- and cross-attention gates."""
    ease = Ease(
        num_layers=2, heads=1, probabilities=torch.sigmoid, box_coder=CODER, hidden_dim=2, renormalise=renormalise
    )
    weights = {
        "hidden.weight": [[1.0], [-1]],
        "hidden.bias": [0.0, 0],
        "output.weight": [[-6.0, 3]],
        "output.bias": [1.0],
    }
    for decay in (*ease.self_decays, *ease.cross_decays):
        decay.load_state_dict({key: torch.tensor(value) for key, value in weights.items()})
    return ease(1, Predictions(LOGITS, BOXES), GROUPS)


SELF_GATES = [
    [1, compute_sigmoid(1 - 6 / 3), compute_sigmoid(1 - 6 / 5)],
    [compute_sigmoid(1 + 3 / 3), 1, compute_sigmoid(1 - 6 / 2)],
    [compute_sigmoid(1 + 3 / 5), compute_sigmoid(1 + 3 / 2), 1],
]


def test_relations_match_analytic_values():
    expected = torch.tensor([[[0, 1 / 3, 1 / 5], [-1 / 3, 0, 1 / 2], [-1 / 5, -1 / 2, 0]]])
    torch.testing.assert_close(compute_relations(torch.tensor([[0.9, 0.7, 0.5]]), BOXES[:, :3], CODER), expected)
    assert not compute_relations(torch.full((1, 3), 0.5), BOXES[:, :3], CODER).any()  # ties


def test_relations_treat_rounding_differences_as_ties():
    score = torch.tensor(0.02)
    scores = torch.stack([score, score.nextafter(torch.tensor(1.0)), score + 1e-5])
    assert compute_relations(scores[None], torch.ones(1, 3, 4), CODER)[0].tolist() == [
        [0, 0, -1],
        [0, 0, -1],
        [1, 1, 0],
    ]


def test_gates_match_analytic_values():
    modulation = build_example_modulation()
    torch.testing.assert_close(modulation.self_gate.rows(slice(0, 3))[0, 0], torch.tensor(SELF_GATES))
    # The maximum IoU with a higher-scoring query is 0 for A, 1/3 for B and 1/2 for C.
    expected = [compute_sigmoid(1), compute_sigmoid(1 - 6 / 3), compute_sigmoid(1 - 6 / 2), 1]
    assert modulation.cross_gate.flatten().tolist() == pytest.approx(expected)


def test_initial_cross_attention_gates_alternate_decreasing_and_constant():
    ease = build_small_model("ease_dino_r50").transformer.decoder.plugin
    modulation = ease(1, Predictions(LOGITS, BOXES), GROUPS)
    decreasing_gate, constant_gate = modulation.cross_gate[0, :3].T.tolist()
    assert decreasing_gate == pytest.approx(
        [compute_sigmoid(4), compute_sigmoid(4 - 8 / 3), compute_sigmoid(4 - 8 / 2)]
    )
    assert constant_gate == pytest.approx([compute_sigmoid(4)] * 3)
    assert modulation.self_gate.rows(slice(0, 3)).unique().tolist() == pytest.approx([compute_sigmoid(4), 1])


@pytest.mark.parametrize("renormalise", [False, True])
def test_attention_applies_gate_after_softmax(renormalise):
    modulation = build_example_modulation(renormalise)
    attention_mask = torch.zeros(4, 4, dtype=torch.bool)
    attention_mask[:3, 3] = True
    zeros, values = torch.zeros(1, 1, 4, 1), torch.tensor([3.0, 6.0, 9.0, 30.0]).view(1, 1, 4, 1)
    attended = attention.compute_attention(zeros, zeros, values, attention_mask, gate=modulation.self_gate)
    expected = [(3 * a + 6 * b + 9 * c) / (a + b + c if renormalise else 3) for a, b, c in SELF_GATES] + [48 / 4]
    assert attended.flatten().tolist() == pytest.approx(expected)
    gated = merge_heads(values, modulation.cross_gate)
    assert gated.flatten().tolist() == pytest.approx(
        [3 * compute_sigmoid(1), 6 * compute_sigmoid(-1), 9 * compute_sigmoid(-2), 30]
    )


@pytest.mark.parametrize("name", ["dino_r50", "detr_r50", "conditional_detr_r50", "anchor_detr_r50", "h_detr_r50"])
@pytest.mark.parametrize("gate_type", ["SELF_ATTENTION", "CROSS_ATTENTION"])
def test_each_gate_changes_output_and_unit_gate_matches_baseline(name, gate_type):
    baseline = build_small_model(name).eval()
    perturb_parameters(baseline.transformer)
    gate_settings = {f"EASE.{key}": key == gate_type for key in ("SELF_ATTENTION", "CROSS_ATTENTION")}
    ease = build_small_model(name, {"DECODER.PLUGIN": "ease", "EASE.INIT_BIAS": 0, **gate_settings})
    missing_keys, _ = ease.load_state_dict(baseline.state_dict(), strict=False)
    assert missing_keys and all(f"plugin.{gate_type.split('_')[0].lower()}_decays" in key for key in missing_keys)

    ease.eval()
    images = generate_images()
    expected, gated_layers = baseline.run_on_images(images).layers, ease.run_on_images(images).layers
    assert torch.equal(gated_layers[0].logits, expected[0].logits)  # the first layer has no gates
    assert (gated_layers[1].logits - expected[1].logits).abs().max() > 1e-3
    for key, parameter in ease.transformer.decoder.plugin.named_parameters():
        if key.endswith("output.bias"):
            parameter.data.fill_(100)
    for actual_layer, expected_layer in zip(ease.run_on_images(images).layers, expected, strict=True):
        torch.testing.assert_close(actual_layer.logits, expected_layer.logits, atol=1e-5, rtol=0)
        torch.testing.assert_close(actual_layer.boxes, expected_layer.boxes, atol=2e-6, rtol=0)


def test_main_queries_are_independent_of_denoising_queries():
    model, images = build_small_model("ease_dino_r50", {"EASE.INIT_BIAS": 0}), generate_images()
    perturb_parameters(model.transformer)
    perturb_parameters(model.transformer.decoder.plugin, scale=1)
    first, second = (model.run_on_images(images, generate_targets((2, 4))).layers[-1] for _ in range(2))
    assert not torch.equal(first.boxes[:, 12:], second.boxes[:, 12:])
    assert torch.equal(first.boxes[:, :12], second.boxes[:, :12])
    assert torch.equal(first.logits[:, :12], second.logits[:, :12])
    (first.logits[:, :12].sum() + first.boxes[:, :12].sum()).backward()
    assert not model.transformer.denoising.label_embedding.grad.any()


def test_blockwise_recomputation_preserves_outputs_and_gradients(monkeypatch):
    model, images = build_small_model("ease_dino_r50"), generate_images()
    perturb_parameters(model.transformer)
    parameters = [*model.transformer.decoder.plugin.parameters(), model.transformer.query_init.content]

    def compute_logits_and_gradients():
        logits = model.run_on_images(images).layers[-1].logits
        return logits, *torch.autograd.grad(logits.square().sum(), parameters)

    expected = compute_logits_and_gradients()
    monkeypatch.setattr(attention, "_CPU_BLOCK_SIZE", 250)  # 5 rows per block
    torch.testing.assert_close(compute_logits_and_gradients(), expected, atol=1e-4, rtol=1e-4)
