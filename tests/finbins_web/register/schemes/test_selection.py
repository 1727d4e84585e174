from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
from django.db import connection

from finbins_web.core.exceptions import FinBinsError
from finbins_web.register.models import Code, CodeSource, Firm, Scheme
from finbins_web.register.schemes import get_or_create_scheme, get_scheme_index, select_scheme
from finbins_web.register.services.codes import assign_codes

pytestmark = pytest.mark.django_db


def test_select_scheme_defaults_to_uk_sic_then_to_current():
    assert select_scheme(name=None).key == "uk-sic-2007"
    assert select_scheme(name="NACE-2").key == "nace-2"
    assert select_scheme(name=None) == Scheme.get_current() == get_or_create_scheme("nace-2")


def test_select_scheme_rejects_change_once_firms_are_coded():
    scheme = select_scheme(name="nace-2")
    firm = Firm.objects.create(reference="1")
    assign_codes(
        {firm.pk: get_scheme_index(scheme).ids["64.19"]}, scheme=scheme, source=CodeSource.SOURCE
    )
    with pytest.raises(FinBinsError, match="coded in NACE Rev. 2,.*finbins recode --to own"):
        select_scheme(name="own")
    assert list(Scheme.objects.all()) == [scheme]
    assert not get_or_create_scheme("own").is_current
    assert Scheme.get_current() == scheme


def test_select_scheme_lists_choices_for_unknown_name():
    with pytest.raises(FinBinsError, match='"nace2".*nace-2, nace-2.1'):
        select_scheme(name="nace2")


def test_select_scheme_keeps_language_unless_given():
    assert select_scheme(name="naf-2").language == "french"
    assert select_scheme(name="own").language == "english"
    select_scheme(name=None, language="German")
    assert select_scheme(name="own").language == "german"
    with pytest.raises(FinBinsError, match="elvish.*english"):
        select_scheme(name=None, language="elvish")


def test_code_list_is_keyed_by_file_name(tmp_path):
    path = tmp_path / "upload"
    path.write_text("code,title\n01.11Z,Céréales\n01.12Z,Riz\n")
    scheme = select_scheme(name="../lists/naf.csv", code_list=path)
    assert (scheme.key, scheme.language) == ("naf.csv", "french")
    assert (
        select_scheme(name="./naf.csv", code_list=path) == select_scheme(name="naf.csv") == scheme
    )


def test_rejected_code_list_creates_no_scheme(tmp_path):
    path = tmp_path / "codes.csv"
    path.write_text("code,parent\n10,20\n20,10\n")
    with pytest.raises(FinBinsError, match="its own ancestor"):
        select_scheme(name="codes.csv", code_list=path)
    assert not Scheme.objects.exists()


@pytest.mark.django_db(transaction=True)
def test_concurrent_processes_load_one_scheme():
    barrier = Barrier(3)

    def get_scheme_id(get_scheme):
        try:
            barrier.wait()
            return get_scheme(name="nace-2").pk
        finally:
            connection.close()

    with ThreadPoolExecutor(3) as pool:
        assert (
            len(set(pool.map(get_scheme_id, [select_scheme, select_scheme, get_or_create_scheme])))
            == 1
        )
    assert (Scheme.get_current().key, Code.objects.count()) == ("nace-2", 996)
