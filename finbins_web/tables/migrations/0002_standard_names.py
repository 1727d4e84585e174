from django.db import migrations


class Migration(migrations.Migration):
    dependencies = [("tables", "0001_initial")]

    operations = [migrations.RenameField("upload", "created", "created_at")]
