"""A chat model writes a concept's sentences from a phrase."""

from selfcond.concept_writer.running import WRITTEN, build_about, check_phrase, write_concept

__all__ = ["WRITTEN", "build_about", "check_phrase", "write_concept"]
