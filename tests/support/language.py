"""A tiny language model, and a scorer that shares no code with the pipeline."""

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from benchmarks.generated_language import Transformer
from pipeline.formats.flatbuffer.writer import write_model

TINY = Transformer()


def saved(folder, model=None, texts=None):
    """Write a model and its tokens; returns the overrides."""
    model = model or TINY.with_cache()
    write_model(model, path := folder / f"lm{model.format.value}")
    np.save(folder / "tokens.npy", TINY.texts(80) if texts is None else texts)
    return "experiment=llm", f"model.path={path}", f"data.path={folder / 'tokens.npy'}"


def decoded_logits(path, texts):
    """Decode each text a token at a time, and give the logits from its second position on."""
    decode = Interpreter(str(path)).get_signature_runner("decode")
    details, rows = decode.get_input_details(), []
    for tokens in texts.astype(np.int32):
        cache = {k: np.zeros(d["shape"], "f4") for k, d in details.items() if "kv_" in k}
        for at in np.arange(len(tokens), dtype=np.int32):
            mask = np.where(np.arange(TINY.length) <= at, 0, -1e9).astype("f4")[None, None, None]
            cache = decode(tokens=tokens[None, at : at + 1], input_pos=at[None], mask=mask, **cache)
            rows += [cache.pop("logits").ravel()][: int(at > 0)]
    return np.array(rows, np.float64)


def divergence(source, result, texts=None):
    """The mean KL divergence of the next token, by default on texts that no run has seen."""
    texts = TINY.texts(20, seed=1) if texts is None else texts
    logits = [decoded_logits(path, texts) for path in (source, result)]
    real, other = (x - np.log(np.exp(x).sum(1, keepdims=True)) for x in logits)
    return float((np.exp(real) * (real - other)).sum(1).mean())
