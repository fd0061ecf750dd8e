"""Reading JSON annotation files, with errors that name the file and the entry."""

import gc
from pathlib import Path
from typing import Annotated, Any, TypeAlias, TypeVar

from pydantic import BaseModel, Field, ValidationError
from pydantic_core import from_json

from ....utils.errors import InputError
from ..text_files import read_text

Model = TypeVar('Model', bound=BaseModel)
CategoryName: TypeAlias = Annotated[str, Field(pattern=r'\S', coerce_numbers_to_str=True)]


def read_json(path: Path) -> Any:
    """Return the content of the JSON file at ``path``."""
    text = read_text(path)
    # The garbage collector would traverse the growing content many times, and find no cycle.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return from_json(text)
    except ValueError as error:
        raise InputError(f'{path} is not valid JSON ({error}): export it again.') from None
    finally:
        if was_collecting:
            gc.enable()


def validate_content(model: type[Model], content: Any, path: Path, format_name: str) -> Model:
    """Return the ``content`` of the file at ``path`` as a ``model`` of the format ``format_name``."""
    try:
        return model.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        location = ''.join(
            f'[{key}]' if isinstance(key, int) else f'.{key}' for key in first['loc']
        )
        cause = 'Input should be an object' if first['type'] == 'model_type' else first['msg']
        raise InputError(
            f'{path} is not a valid {format_name} file. {location[1:] or "Top level"}: {cause}.'
        ) from None
