"""Variables from AWS Secrets Manager, for platforms whose launch file would otherwise show a token."""

import json
from collections.abc import Mapping

from trainer.errors import InputError, OutageError

VARIABLE = "TRAINER_SECRET"


def secret_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Reads the secret that TRAINER_SECRET names. A JSON object gives a variable for each key, and text is HF_TOKEN."""
    name = environment.get(VARIABLE)
    if not name:
        return {}
    text = _read_secret(name, _region(name, environment))
    if text.lstrip().startswith("{"):
        try:
            variables = json.loads(text)
        except ValueError:
            raise InputError(f"The secret in {VARIABLE} begins like a JSON object, but is none.") from None
    else:
        variables = {"HF_TOKEN": text.strip()}
    return {key: str(value) for key, value in variables.items() if key not in environment and "=" not in key}


def _region(name: str, environment: Mapping[str, str]) -> str | None:
    """Returns the region in the secret's ARN, or else in the SageMaker job's, or else AWS_REGION."""
    arn = name if name.startswith("arn:") else environment.get("TRAINING_JOB_ARN", "")
    fields = arn.split(":")  # arn:partition:service:region:...
    return fields[3] if len(fields) > 3 else environment.get("AWS_REGION")


def _read_secret(name: str, region: str | None) -> str:
    import boto3
    from botocore import exceptions

    try:
        return boto3.client("secretsmanager", region).get_secret_value(SecretId=name).get("SecretString", "")
    except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
        raise OutageError(f"Secrets Manager cannot be reached. In a VPC it needs an endpoint. {error}") from error
    except (exceptions.BotoCoreError, exceptions.ClientError, ValueError) as error:
        raise InputError(
            f"Cannot read the secret in {VARIABLE}. It takes secretsmanager:GetSecretValue. {error}"
        ) from error
