"""A function. Deploy it with `hotbed fn deploy hello examples/function`."""

from typing import Any


def handler(event: dict[str, Any], context: object) -> dict[str, Any]:
    name = event.get("queryStringParameters", {}).get("name", "world")
    return {"statusCode": 200, "headers": {"content-type": "text/plain"}, "body": f"Hello, {name}!\n"}
