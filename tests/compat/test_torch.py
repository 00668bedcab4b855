"""Contract tests for the private APIs of torch that `eyechart.compat.torch` uses."""

import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from eyechart.compat import torch as torch_compat
from eyechart.models.local.onednn import HAS_ONEDNN


@contextmanager
def check_contract(api_name):
    try:
        yield
    except Exception as error:
        error.add_note(f"torch {torch.__version__} changed {api_name}: update eyechart/compat/torch.py")
        raise


def test_importing_the_package_does_not_import_torch_or_transformers():
    script = "import sys, eyechart.compat.transformers; print(sorted({'torch', 'transformers'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_flash_attention_has_the_expected_positional_parameters():
    expected = "query key value cum_seq_q cum_seq_k max_q max_k dropout_p is_causal return_debug_mask"
    with check_contract("aten._flash_attention_forward"):
        parameters = torch.ops.aten._flash_attention_forward.default._schema.arguments
        assert " ".join(parameter.name for parameter in parameters if not parameter.kwarg_only) == expected


def test_flash_attention_returns_one_log_sum_exp_per_query_and_head():
    with check_contract("aten._flash_attention_forward"), FakeTensorMode():
        query = torch.empty(5, 4, 8, dtype=torch.bfloat16)
        key = torch.empty(9, 2, 8, dtype=torch.bfloat16)
        offsets = torch.empty(3, dtype=torch.int32)
        output, log_sum_exp = torch_compat.call_flash_attention(
            query, key, key, offsets, offsets, max_queries=3, scale=0.5, window=(4, 0), key_lengths=offsets[:2]
        )
        assert output.shape == query.shape
        assert log_sum_exp.shape == (5, 4)


def test_cpu_attention_supports_grouped_heads_and_returns_the_log_sum_exp():
    query = torch.randn(1, 4, 3, 8)
    key, value = torch.randn(2, 1, 2, 5, 8)
    bias = torch.randn(3, 5)
    scores = query @ key.repeat_interleave(2, 1).mT * 0.5 + bias
    with check_contract("aten._scaled_dot_product_flash_attention_for_cpu"):
        output, log_sum_exp = torch_compat.call_cpu_attention(query, key, value, 0.5, bias)
        torch.testing.assert_close(output, scores.softmax(-1) @ value.repeat_interleave(2, 1))
        torch.testing.assert_close(log_sum_exp, scores.logsumexp(-1))


@pytest.mark.skipif(not HAS_ONEDNN, reason="torch has no oneDNN kernels for this processor")
def test_onednn_linear_accepts_packed_and_contiguous_weights():
    weight, bias, inputs = torch.randn(6, 4), torch.randn(6), torch.randn(3, 4)
    with check_contract("mkldnn._reorder_linear_weight or mkldnn._linear_pointwise"):
        packed_weight = torch_compat.pack_onednn_weight(weight, batch_size=256)
        assert torch.equal(packed_weight.to_dense(), weight)
        actual = torch_compat.apply_onednn_linear(packed_weight, bias, inputs)
        torch.testing.assert_close(actual, inputs @ weight.T + bias)
        torch.testing.assert_close(torch_compat.apply_onednn_linear(weight, None, inputs), inputs @ weight.T)


def test_copy_tensors_overwrites_targets_of_mixed_dtypes():
    sources = [torch.tensor([1, 2]), torch.tensor([True])]
    targets = [torch.zeros_like(source) for source in sources]
    with check_contract("torch._foreach_copy_"):
        torch_compat.copy_tensors(targets, sources)
        torch.testing.assert_close(targets, sources)


def test_submodule_dict_replaces_a_child_module():
    parent = torch.nn.Sequential(torch.nn.ReLU())
    replacement = torch.nn.Identity()
    with check_contract("Module._modules"):
        torch_compat.get_submodule_dict(parent)["0"] = replacement
        assert parent[0] is replacement


def test_recompile_limit_applies_only_during_the_call():
    with check_contract("torch._dynamo.config.recompile_limit"):
        original_limit = torch._dynamo.config.recompile_limit
        assert torch_compat.call_with_recompile_limit(99, lambda: torch._dynamo.config.recompile_limit) == 99
        assert torch._dynamo.config.recompile_limit == original_limit
