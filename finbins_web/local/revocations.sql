-- Keeps a restore from granting access that the installation has withdrawn.
--
-- This runs first in the restore's transaction. It copies the current tokens and users to temporary
-- tables, and registers a deferred trigger that applies them to the backup's rows when the backup's
-- script commits. So no crash can leave the backup restored and a revocation lost. It runs before
-- migrations, and so may use only tables and columns that every release has.
--
-- The backup has the same origin if both databases were created at the same instant. Only then can
-- users be matched, and can a missing row be a deletion: its id is one that this installation's
-- sequence has passed. Sequences never move back, so that deletions outlast a series of restores.

CREATE TEMP TABLE previous_installation AS SELECT
    (SELECT min(applied) FROM django_migrations) AS created_at,
    pg_sequence_last_value(pg_get_serial_sequence('api_token', 'id')) AS max_token_id,
    pg_sequence_last_value(pg_get_serial_sequence('auth_user', 'id')) AS max_user_id;
CREATE TEMP TABLE previous_token AS SELECT digest, revoked_at FROM api_token;
CREATE TEMP TABLE previous_user AS SELECT
    username, password, is_active, is_staff, is_superuser,
    ARRAY(
        SELECT name FROM auth_user_groups JOIN auth_group ON auth_group.id = group_id
        WHERE user_id = account.id
    ) AS group_names,
    ARRAY(
        SELECT codename FROM auth_user_user_permissions
        JOIN auth_permission ON auth_permission.id = permission_id
        WHERE user_id = account.id
    ) AS codenames
FROM auth_user AS account;
CREATE TEMP TABLE kept_revocation (change text, name text);

CREATE FUNCTION pg_temp.apply_revocations() RETURNS trigger
LANGUAGE plpgsql SET search_path = public AS $$
DECLARE
    installation record;
    has_same_origin boolean;
BEGIN
    DELETE FROM django_session;
    SELECT * INTO installation FROM previous_installation;
    has_same_origin := installation.created_at = (SELECT min(applied) FROM django_migrations);

    WITH changed AS (
        UPDATE api_token AS token SET revoked_at = coalesce(previous.revoked_at, now())
        FROM api_token AS restored LEFT JOIN previous_token AS previous USING (digest)
        WHERE token.id = restored.id AND token.revoked_at IS NULL AND (
            previous.revoked_at IS NOT NULL
            OR previous.digest IS NULL AND has_same_origin AND token.id <= installation.max_token_id
        )
        RETURNING token.name
    ) INSERT INTO kept_revocation SELECT 'Tokens that stay revoked', name FROM changed;

    IF NOT has_same_origin THEN
        RETURN NULL;
    END IF;

    WITH changed AS (
        UPDATE auth_user AS account SET is_active = false
        FROM auth_user AS restored LEFT JOIN previous_user AS previous USING (username)
        WHERE account.id = restored.id AND account.is_active
            AND coalesce(NOT previous.is_active, account.id <= installation.max_user_id)
        RETURNING account.username
    ) INSERT INTO kept_revocation SELECT 'Users who stay deactivated', username FROM changed;

    WITH flags AS (
        UPDATE auth_user AS account SET
            is_staff = account.is_staff AND previous.is_staff,
            is_superuser = account.is_superuser AND previous.is_superuser
        FROM previous_user AS previous
        WHERE account.username = previous.username AND (
            account.is_staff > previous.is_staff OR account.is_superuser > previous.is_superuser
        )
        RETURNING account.username
    ), memberships AS (
        DELETE FROM auth_user_groups
        USING auth_user AS account JOIN previous_user AS previous USING (username), auth_group
        WHERE user_id = account.id AND group_id = auth_group.id
            AND auth_group.name <> ALL (previous.group_names)
        RETURNING account.username
    ), permissions AS (
        DELETE FROM auth_user_user_permissions
        USING auth_user AS account JOIN previous_user AS previous USING (username), auth_permission
        WHERE user_id = account.id AND permission_id = auth_permission.id
            AND codename <> ALL (previous.codenames)
        RETURNING account.username
    ) INSERT INTO kept_revocation SELECT 'Users whose permissions stay reduced', username
    FROM (TABLE flags UNION TABLE memberships UNION TABLE permissions) AS changed;

    -- A backup that has replaced the installation's password holds the later one.
    IF to_regclass('local_replacedpassword') IS NOT NULL THEN
        DELETE FROM previous_user
        WHERE sha256(convert_to(password, 'UTF8')) IN (SELECT digest FROM local_replacedpassword);
    END IF;
    WITH changed AS (
        UPDATE auth_user AS account SET password = previous.password FROM previous_user AS previous
        WHERE account.username = previous.username AND account.password <> previous.password
        RETURNING account.username
    ) INSERT INTO kept_revocation SELECT 'Users who keep a changed password', username FROM changed;

    PERFORM setval(sequence_name, greatest(max_id, pg_sequence_last_value(sequence_name)))
    FROM (
        VALUES
            (pg_get_serial_sequence('api_token', 'id')::regclass, installation.max_token_id),
            (pg_get_serial_sequence('auth_user', 'id')::regclass, installation.max_user_id)
    ) AS sequences (sequence_name, max_id);
    RETURN NULL;
END $$;

CREATE CONSTRAINT TRIGGER apply_revocations AFTER UPDATE ON previous_installation
INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION pg_temp.apply_revocations();
UPDATE previous_installation SET created_at = created_at;  -- Queues the trigger.
