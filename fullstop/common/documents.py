"""Checking a parsed document against its model."""

from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from fullstop.errors import invalid, invalid_fields

Model = TypeVar("Model", bound=BaseModel)


def checked(model: type[Model], data: Any) -> Model:
    if not isinstance(data, dict):
        raise invalid("body", "must be a JSON object")
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise invalid_fields(error.errors(include_url=False, include_input=False)) from None
