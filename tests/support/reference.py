"""The protocols written out from their definitions, and a plain Transformers loop.

Nothing here uses the code under test.
"""

PROTOCOLS = (
    "sliding",
    "chunked",
    "single-pass",
    "packed",
    "hf",
    "gptq",
    "llama-cpp",
    "lm-eval",
    "paloma",
)


def cut(protocol, s, context, stride, added_bos=None):
    """The windows of one sequence, each with how many of its last tokens are scored."""
    n, windows = len(s), []
    if protocol in ("sliding", "lm-eval", "paloma"):
        size, step = (context, stride) if protocol == "sliding" else (context + 1, context)
        windows.append((s[:size], len(s[:size]) - 1))
        done = size
        while done < n:
            end = min(done + step, n)
            window = s[end - size : end]
            if protocol == "sliding" and added_bos is not None:
                window = [added_bos, *window[1:]]
            windows.append((window, end - done))
            done = end
    elif protocol in ("chunked", "packed", "single-pass"):
        for start in [0] if protocol == "single-pass" else range(0, n, context - 1):
            window = s[start : start + context]
            windows.append((window, len(window) - 1))
    elif protocol == "hf":
        held = 0
        for start in range(0, n, stride):
            window = s[start : start + context]
            windows.append((window, min(start + len(window) - held, len(window) - 1)))
            held = start + len(window)
            if held == n:
                break
    else:
        for k in range(n // context):
            window = s[k * context : (k + 1) * context]
            if protocol == "gptq":
                windows.append((window, context - 1))
            else:
                window = window if added_bos is None else [added_bos, *window[1:]]
                windows.append((window, context - context // 2 - 1))
    return [(window, scored) for window, scored in windows if scored > 0]


def windows(protocol, texts, tokenizer, context, stride=None):
    def plain(text, split):
        return tokenizer(text, add_special_tokens=False, split_special_tokens=split).input_ids

    bos, eos = ([] if t is None else [t] for t in (tokenizer.bos_token_id, tokenizer.eos_token_id))
    documents = [text for text in texts if text]
    if protocol in ("hf", "gptq"):
        sequences = [tokenizer("\n\n".join(texts)).input_ids]
    elif protocol == "llama-cpp":
        file = "\n".join(texts).removesuffix("\n")
        sequences = [tokenizer(file, split_special_tokens=True).input_ids]
    elif protocol == "packed":
        sequences = [(bos or eos) + [t for text in documents for t in plain(text, True) + eos]]
    else:
        prefix = eos if protocol == "paloma" else bos or eos
        is_ours = protocol not in ("lm-eval", "paloma")
        sequences = [prefix + plain(text, is_ours) for text in documents]
    added_bos = bos[0] if bos and tokenizer("a").input_ids[0] == bos[0] else None
    stride = stride or context // 2
    return [w for s in sequences for w in cut(protocol, s, context, stride, added_bos)]


def losses(model, windows):
    """Each scored token's loss, in order."""
    import torch

    found = []
    with torch.no_grad():
        for window, scored in windows:
            ids = torch.tensor(window)
            logits = model(ids[None, :-1]).logits[0, -scored:].double()
            found += (-logits.log_softmax(-1)[range(scored), ids[-scored:]]).tolist()
    return found


def evaluate(folder, protocol, texts, context, stride=None):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype="float32", attn_implementation="eager"
    )
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return losses(model, windows(protocol, texts, tokenizer, context, stride))
