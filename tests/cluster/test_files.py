from random import Random

import tenure
from tests.support.sessions import output_of


async def test_a_file_is_uploaded_in_pieces_to_one_host_and_sent_to_another(serve):
    a, b = await serve(2)
    file = tenure.File(Random(1).randbytes(3_000_000), "application/pdf", "a.pdf")
    await output_of(a.session(), "say first")
    part = await a.session().upload(file)
    assert await output_of(b.session(), ["say read", part]) == "read"
    assert await b.session().download("turn-2-0") == file
