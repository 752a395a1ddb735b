"""The program that `launch` starts for each device."""

import os
import pickle
import sys
import traceback
from pathlib import Path

from benchmarks.libraries import as_program, exit_with_parent, library_call
from datamodules.errors import UserError
from datamodules.files.cache import write_text


def main(scratch: Path) -> None:
    exit_with_parent()
    as_program()
    try:
        with library_call():
            from benchmarks.runs.start import run_as_one_of_several

            run_as_one_of_several(*pickle.loads((scratch / "arguments").read_bytes()))
    except UserError as error:
        write_text(scratch / f"{os.getpid()}.mistake", str(error))
        os._exit(2)
    except BaseException:
        write_text(scratch / f"{os.getpid()}.crash", traceback.format_exc())
        os._exit(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
