"""The lessons' pages: their links lead somewhere, and the code that they quote is the code that runs."""

import re
import unittest
from pathlib import Path

COURSE = Path(__file__).resolve().parents[2] / "examples/lessons"
PAGES = sorted(COURSE.rglob("README.md"))


def trimmed(text):
    return "\n".join(line.strip() for line in text.splitlines())


class Pages(unittest.TestCase):
    def test_quoted_code_is_in_a_file_beside_the_page(self):
        # tests/docs builds the blocks marked cpp or cuda. Those marked cc or cu are quotations.
        quotations = [
            (page, block) for page in PAGES for block in re.findall(r"(?s)```c[cu]\n(.*?)```", page.read_text())
        ]
        self.assertTrue(quotations)
        for page, block in quotations:
            sources = [file for file in page.parent.iterdir() if file.suffix in (".h", ".cpp", ".cu")]
            self.assertTrue(any(trimmed(block) in trimmed(file.read_text()) for file in sources), f"{page}:\n{block}")

    def test_the_first_lesson_shows_its_whole_program(self):
        folder = COURSE / "0_first_program"
        self.assertIn((folder / "program.cu").read_text(), (folder / "README.md").read_text())

    def test_links_name_files(self):
        for page in PAGES:
            for target in re.findall(r"\]\(([^)#: ]+)[)#]", page.read_text()):
                self.assertTrue((page.parent / target).exists(), f"{page}: {target}")


unittest.main()
