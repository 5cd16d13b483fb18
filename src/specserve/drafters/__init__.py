"""Cheap guesses at the target's next tokens, behind `base.Drafter`.

To add a drafter:

1. Write NAME.py here, with a subclass of `Drafter`, like ngram.py. For each query, `propose` gives the
   `Candidate`s for the next token, with later tokens nested in their `children`. One with weights also has
   `open`, which returns a `Network`, and for a device `propose_whole`, as in medusa.py.
2. In core/methods.py, write a subclass of `DrafterConfig` with its keys and `drafter = "NAME:Class"`. Its key
   in `METHODS` is the `method` that users write. TensorRT-LLM refuses it unless you override `native_keys`.
3. Describe its keys in docs/configuration.md.

Whatever it proposes, the output stays exact. The engine stops using a drafter whose guesses fail. So to test
one, name it in `speculation`, set `num_draft_tokens`, and read `total_accepted_draft_tokens`.
"""
