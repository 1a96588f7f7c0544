import torch

from tests.support.models import build_small_model, generate_images, perturb_parameters


def test_token_content_equals_proposal_source_token():
    model, captured_outputs = build_small_model("dino_r50", {"QUERIES.TOKEN_CONTENT": True}), []
    query_init = perturb_parameters(model.transformer.query_init)
    query_init.register_forward_hook(lambda module, inputs, outputs: captured_outputs.extend(outputs))
    model.run_on_images(generate_images())
    queries, proposals = captured_outputs
    assert query_init.content is None and not queries.content.requires_grad
    torch.testing.assert_close(query_init.classes(queries.content), proposals.predictions.logits)
