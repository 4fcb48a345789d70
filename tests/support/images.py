"""Decode the images that tools and drawing functions return."""

import base64
import io

import numpy as np
from PIL import Image


def decode_pixels(png):
    """Return rows of RGB values, asserting that the PNG is within host limits and not blank."""
    image = Image.open(io.BytesIO(png))
    assert image.format == "PNG" and max(image.size) <= 1600 and len(png) < 400_000
    pixels = np.asarray(image.convert("RGB"))
    assert (pixels[0, 0] == 255).all() and (pixels < 200).any()
    return pixels


async def call_with_images(tools, tool, **arguments):
    """Return a tool's reply and the decoded images that follow its text content."""
    name = tool if "quantum" in tool else f"{tool}_tool"
    result = await tools.client.call_tool(name, arguments)
    text, *images = result.content
    assert text.type == "text" and all(image.mime_type == "image/png" for image in images)
    return result.structured_content, [
        decode_pixels(base64.b64decode(image.data)) for image in images
    ]
