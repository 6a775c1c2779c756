import pathlib
import re

import pytest

transformers = pytest.importorskip("transformers")


def test_the_first_example_runs_as_written(tmp_path, monkeypatch, capsys):
    """A folder of the model's name holds a toy, so nothing is downloaded."""
    import tokenizers

    readme = (pathlib.Path(__file__).parents[1] / "README.md").read_text()
    code = re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1]
    folder = tmp_path / re.search(r'name = "(.*)"', code)[1]
    words = ["?", "The", "capital", "of", "France", "is"]
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.GraniteMoeConfig(
        **sizes, num_hidden_layers=1, vocab_size=len(words), eos_token_id=None
    )
    transformers.GraniteMoeForCausalLM(config).bfloat16().save_pretrained(folder)
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "?")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    monkeypatch.chdir(tmp_path)
    exec(code, {})
    printed = capsys.readouterr().out.split()
    assert printed[:5] == words[1:] and len(printed) == 5 + 8
