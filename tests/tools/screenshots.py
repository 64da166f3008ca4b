"""Make the screenshots in docs/pictures, by pressing the keys of the manual's walk-through."""

import asyncio
import re

import vllm_trace
from tests.support import ROOT
from tests.support.viewing import press, viewing, with_its_fix

BUG = ["example:42492"]
PICTURES = {
    "opening": (BUG, (136, 32), []),
    "history": (BUG, (100, 24), ["K", "enter"]),
    "traceback": (BUG, (100, 34), ["4", "z"]),
    "two-runs": (with_its_fix("42492"), (160, 40), ["t"]),
}


async def main():
    with vllm_trace.Session() as session:
        for name, (subjects, size, keys) in PICTURES.items():
            async with viewing(session, *subjects, size=size) as pilot:
                await press(pilot, *keys)
                picture = pilot.app.export_screenshot(title="trace view", simplify=True)
            # It would fetch a font, and some programs would drop its indents.
            picture = picture.replace("<svg ", '<svg xml:space="preserve" ', 1)
            (ROOT / f"docs/pictures/{name}.svg").write_text(re.sub(r"@font-face \{.*?\}", "", picture, flags=re.DOTALL))


if __name__ == "__main__":
    asyncio.run(main())
