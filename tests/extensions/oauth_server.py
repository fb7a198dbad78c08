"""django-oauth-toolkit as an OpenID provider on loopback: `oauth_server.py PORT FOLDER`.

Every visitor is the user `alice`, and /o/bank is a protected resource.
While FOLDER/hold exists, the answer to a refresh is held back.
"""

import sys
import time
from pathlib import Path

import django
from django.conf import settings

port, folder = int(sys.argv[1]), Path(sys.argv[2])
urlpatterns = []


def as_alice(respond):
    def middleware(request):
        request.user = alice
        response = respond(request)
        if request.POST.get("grant_type") == "refresh_token":
            with (folder / "refreshes").open("a") as refreshes:
                print(response.content.decode(), file=refreshes)
            while (folder / "hold").exists():
                time.sleep(0.01)
        return response

    return middleware


def validator():
    from oauth2_provider.oauth2_validators import OAuth2Validator

    class Validator(OAuth2Validator):
        def get_additional_claims(self, request):
            return {"sub": request.user.username}

    return Validator()


def signing_key():
    from jwcrypto.jwk import JWK

    return JWK.generate(kty="RSA", size=2048).export_to_pem(True, None).decode()


settings.configure(
    SECRET_KEY="for tests",
    ALLOWED_HOSTS=["127.0.0.1"],
    ROOT_URLCONF=__name__,
    MIDDLEWARE=[f"{__name__}.as_alice"],
    INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes", "oauth2_provider"],
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": folder / "db"}},
    TEMPLATES=[{"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True}],
    STATIC_URL="/static/",
    MIGRATION_MODULES=dict.fromkeys(["auth", "contenttypes", "oauth2_provider"]),
    OAUTH2_PROVIDER={
        "OIDC_ENABLED": True,
        "OIDC_RSA_PRIVATE_KEY": signing_key(),
        "PKCE_REQUIRED": True,
        "SCOPES": {"openid": "Who you are", "charge": "Charge cards", "admin": "Everything"},
        "ACCESS_TOKEN_EXPIRE_SECONDS": 300,
        "OAUTH2_VALIDATOR_CLASS": f"{__name__}.validator",
        "OAUTH_DEVICE_VERIFICATION_URI": f"http://127.0.0.1:{port}/o/device/",
        "DEVICE_FLOW_INTERVAL": 1,
    },
)
django.setup()

if __name__ == "__main__":
    from django.contrib.auth.models import User
    from django.core.management import call_command
    from django.core.servers.basehttp import run
    from django.core.wsgi import get_wsgi_application
    from django.http import HttpResponse
    from django.urls import include, path
    from oauth2_provider.decorators import protected_resource
    from oauth2_provider.models import Application

    call_command("migrate", run_syncdb=True, verbosity=0)
    urlpatterns.append(path("o/", include("oauth2_provider.urls")))
    bank = protected_resource(scopes=["charge"])(lambda request: HttpResponse("ok"))
    urlpatterns.append(path("o/bank", bank))
    alice = User.objects.create(username="alice")
    for client_id, grant in [
        ("browser", Application.GRANT_AUTHORIZATION_CODE),
        ("device", Application.GRANT_DEVICE_CODE),
    ]:
        Application.objects.create(
            client_id=client_id,
            client_type=Application.CLIENT_PUBLIC,
            authorization_grant_type=grant,
            redirect_uris="http://127.0.0.1/callback",
            skip_authorization=True,
            algorithm="RS256",
        )
    run("127.0.0.1", port, get_wsgi_application(), threading=True)
