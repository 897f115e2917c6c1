"""How a backbone expects images and turns to be written."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from thinkworld_episodes import Image
from thinkworld_policy.processing.prompt import Piece, VisionInput
from thinkworld_policy.processing.vocabulary import Vocabulary


@dataclass(frozen=True)
class ChatFormat(ABC):
    """A backbone's chat template. Each method returns pieces: text, control token ids, and `Grid`s of images.

    It holds no weights, since it travels to the data loader's workers.
    """

    vocabulary: Vocabulary
    cell: int
    """The side, in pixels, of the square that one visual token covers."""

    @abstractmethod
    def size(self, frame: Image, min_pixels: int, max_pixels: int) -> tuple[int, int]:
        """The height and width to resize a frame to, given the prompt's limits on its area."""

    @abstractmethod
    def image(self, frame: Image, size: tuple[int, int]) -> list[Piece]:
        """One image, with any control tokens around it."""

    @abstractmethod
    def user_turn(self, content: Sequence[Piece]) -> list[Piece]:
        """The user's turn and the opening of the assistant's. It must end in text or a control token."""

    @abstractmethod
    def answer(self, text: str) -> list[Piece]:
        """The rest of an assistant's turn that is plain text, with the token that ends it."""

    def view(self, frame: Image, size: tuple[int, int], camera: int) -> list[Piece]:
        """The current image of the embodiment's `camera`-th camera. By default only their order tells them apart."""
        return self.image(frame, size)

    def video(self, frames: Sequence[Image], size: tuple[int, int], rate: float) -> list[Piece]:
        """The history: `frames`, oldest first, at `rate` per second. By default one image after another."""
        return [piece for frame in frames for piece in self.image(frame, size)]

    def token_rows(self, image: VisionInput) -> int:
        """How many rows an image's visual tokens form, for drawing attention maps."""
        return image.size[0] // self.cell
