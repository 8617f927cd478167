"""Maps the keys of version 1 models and training checkpoints to their current names."""

from typing import TYPE_CHECKING, Any

from refseg.models import registry

if TYPE_CHECKING:
    from torch import nn

V1_KEYS: dict[str, str | None] = {
    "Config(token_steps)": None,
    "LearnedFusion(prompt_token)": None,
    "LearnedFusion.token": None,
    "LearnedFusion.words": "prompt_embedding",
    "LearnedFusion.objects": "object_embedding",
    "LearnedFusion.read_words": "word_attention",
    "LearnedFusion.wording": "sentence_head",
    "LearnedFusion.fit": "score_head",
    "LearnedFusion.presence": "presence_head",
    "LearnedFusion.asked": "rank_weight_head",
    "PromptEmbedding.positions": "position_embeddings",
    "ObjectEmbedding.sighting": "observation_mlp",
    "ObjectEmbedding.pooled": "pool_projection",
    "ObjectEmbedding.name": "name_projection",
    "ObjectEmbedding.pair": "pair_mlp",
    "RankEncoding.matters": "category_head",
    "PairwiseGeometry.wanted": "pair_query",
    "RelationLayer.neighbours": "pairwise_geometry",
    "RelationLayer.standing": "rank_encoding",
    "RelationLayer.stood": "rank_projection",
    "GatedRelationLayer.read_words": "word_attention",
    "ReferFormer.read_objects": "object_attention",
    "Mttr.mixers": "self_attentions",
    "Mttr.blank_queries": "decoder_queries",
    "Mttr.decode": "decoder_attention",
    "TempCD.rounds": "referent_layers",
    "_ReferentLayer.collect": "collection_attention",
    "_ReferentLayer.frames": "frame_embeddings",
    "_ReferentLayer.distribute": "distribution_attention",
    "_TemporalScaleLayer.pooled": "pool_projection",
    "_TemporalScaleLayer.read_objects": "object_attention",
    "Wnet.look": "speech_attention",
    "Wnet.settle": "speech_feed_forward",
    "_AudioVisualResidual.sound": "sound_projection",
    "_AudioVisualResidual.look": "object_mlp",
    "_AudioVisualResidual.active": "activity_head",
    "SoundSources.hidden": "hidden_layer",
    "SoundSources.named": "classifier",
    "_SpeechEncoder.frames": "frame_projection",
    "_SpeechEncoder.sounds": "frame_blocks",
    "_SpeechEncoder.words": "token_blocks",
    "_SpeechEncoder.pairs": "downsample",
    "_SpeechEncoder.wanted": "pooling_head",
    "_SpeechEncoder.meant": "embedding_head",
    "_SpeechEncoder.kinds": "embedding_biases",
    "_SpeechEncoder.heard": "voice_activity_head",
    "_ConvBlock.taps": "depthwise_conv",
    "_ConvBlock.mix": "mlp",
}
"""Each version 1 name and its current name, or None if it was removed.

`Class.attribute` is a submodule, parameter or buffer, and `Class(option)` is a constructor option.
`Class` is the current name of one of refseg's classes. An entry applies to its subclasses too,
wherever they are nested, and to no other class that has an attribute of that name.
"""

_PACKAGES = "refseg", "refseg_encoders", "refseg_fusion"
_PLUGIN_KINDS = {
    "fusion": "fusion",
    "proposer": "proposers",
    "backbone": "backbones",
    "transcriber": "transcribers",
}
# Version 1 indexes optimizer state by parameter order, in which the removed ones had positions.
_V1_REMOVED_AFTER = {"fusion.asked.bias": ("fusion.token.weight", "fusion.token.bias")}


def migrate_key(model: "nn.Module", key: str) -> str | None:
    """The current `state_dict` key of a version 1 key; None if its tensor was removed."""
    owner, names = model, []
    for v1_name in key.split("."):
        if (name := _get_current_name(type(owner), "{}.{}", v1_name)) is None:
            return None
        owner = getattr(owner, name, None)  # type: ignore[assignment]
        names.append(name)
    return ".".join(names)


def migrate_state(model: "nn.Module", state: dict[str, Any]) -> dict[str, Any]:
    return {key: value for v1_key, value in state.items() if (key := migrate_key(model, v1_key))}


def migrate_options(owner: type, options: dict[str, Any]) -> dict[str, Any]:
    """The keyword arguments for the class `owner`, from version 1's."""
    return {
        name: value
        for v1_name, value in options.items()
        if (name := _get_current_name(owner, "{}({})", v1_name))
    }


def migrate_description(description: dict[str, Any]) -> dict[str, Any]:
    """The contents of a `model.json`, or a config's `[model]` table, with current option names."""

    def migrate_plugin(kind: str, options: Any) -> Any:
        if not (isinstance(options, dict) and "name" in options):
            return options  # The caller reports a malformed entry.
        return migrate_options(registry.load_entry_point(kind, options["name"]), options)

    migrated = dict(description)
    for key, value in description.items():
        if key == "encoders":
            migrated[key] = [migrate_plugin("encoders", options) for options in value]
        elif key in _PLUGIN_KINDS:
            migrated[key] = migrate_plugin(_PLUGIN_KINDS[key], value)
    return migrated


def get_v1_parameter_order(model: "nn.Module", keys: list[str]) -> list[str | None]:
    """The current parameter `keys`, with None inserted where version 1 had a removed one."""
    order: list[str | None] = list(keys)
    for v1_key, removed_keys in _V1_REMOVED_AFTER.items():
        key = migrate_key(model, v1_key)
        if key in order and not any(migrate_key(model, name) for name in removed_keys):
            index = order.index(key) + 1
            order[index:index] = [None] * len(removed_keys)
    return order


def _get_current_name(owner: type, pattern: str, v1_name: str) -> str | None:
    for base in getattr(owner, "__mro__", ()):
        entry = pattern.format(base.__name__, v1_name)
        if entry in V1_KEYS and base.__module__.partition(".")[0] in _PACKAGES:
            return V1_KEYS[entry]
    return v1_name
