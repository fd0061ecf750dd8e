"""The exports of labeling tools, which name their classes and are drawn as masks in memory."""
