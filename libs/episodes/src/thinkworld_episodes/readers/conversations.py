"""One entry of a question-answer file, in the layouts that LLaVA, ShareGPT and chat APIs use."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from thinkworld_episodes.errors import InputError
from thinkworld_episodes.files import VIDEO_SUFFIXES
from thinkworld_episodes.readers.contract import Unusable

TURN_KEYS = ("conversations", "conversation", "messages")
MEDIA_KEYS = ("image", "images", "image_path", "video", "videos", "video_path", "file_name")
ASKERS, ANSWERERS = ("human", "user"), ("gpt", "assistant", "model")
PLACEHOLDER = re.compile(r"<(?:image|video)>\n?")


@dataclass
class Conversation:
    media: list[str] = field(default_factory=list)
    questions: list[str] = field(default_factory=list)
    answers: list[str] = field(default_factory=list)

    @property
    def is_video(self) -> bool:
        return any(name.lower().endswith(VIDEO_SUFFIXES) for name in self.media)


def is_conversation(entry: Any) -> bool:
    return isinstance(entry, dict) and (
        any(key in entry for key in TURN_KEYS) or {"question", "answer"} <= entry.keys()
    )


def parse(entry: Any) -> Conversation:
    """Each question with the answer that follows it. Raises `Unusable` if there is no such pair."""
    if isinstance(entry, InputError):
        raise Unusable("broken line", entry)
    if not is_conversation(entry):
        raise Unusable(
            "not a conversation", "it needs `conversations`, `messages`, or `question` and `answer`"
        )
    result = Conversation()
    for key in MEDIA_KEYS:
        result.media += _names(entry.get(key))
    turns = next((entry[key] for key in TURN_KEYS if entry.get(key)), None) or [
        {"role": "user", "content": entry.get("question")},
        {"role": "assistant", "content": entry.get("answer")},
    ]
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise Unusable("not a conversation", "its turns are not a list of objects")
    question = None
    inline: list[str] = []
    for turn in turns:
        role = str(turn.get("from", turn.get("role"))).strip().lower()
        content = turn.get("value", turn.get("content"))
        if role in ASKERS and content in (None, "", []):
            question = None  # Unlike a bare `<image>`, which asks for a caption, this question was lost.
        elif role in ASKERS:
            asked = PLACEHOLDER.sub("", _text(content, inline)).strip()
            question = f"{question}\n{asked}".strip() if question else asked
        elif role in ANSWERERS and question is not None:
            if answer := _text(content, []).strip():
                result.questions.append(question)
                result.answers.append(answer)
            question = None
    result.media = result.media or inline
    if not result.answers:
        raise Unusable("no answered question")
    if not result.media:
        raise Unusable("no image or video")
    if result.is_video and len(result.media) > 1:
        raise Unusable("a video together with other media")
    return result


def _names(value: Any) -> list[str]:
    if isinstance(value, list):
        return [name for item in value for name in _names(item)]
    if isinstance(value, dict):
        value = value.get("path") or value.get("url")
    if not isinstance(value, str) or not value.strip():
        return []
    return [value.strip().removeprefix("file://").replace("\\", "/")]


def _text(content: Any, media: list[str]) -> str:
    """A turn's text. Media named among its parts go to `media`; numbers and lists of points stay as JSON."""
    if isinstance(content, list) and content and all(isinstance(p, dict) and "type" in p for p in content):
        for part in content:
            for key in (*MEDIA_KEYS, "image_url", "video_url", "path", "url"):
                media += _names(part.get(key))
        return "\n".join(str(part["text"]) for part in content if part.get("text") is not None)
    if content is None or isinstance(content, str):
        return content or ""
    return json.dumps(content, ensure_ascii=False)
