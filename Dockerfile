FROM python:3.14-slim

RUN apt-get update \
    && apt-get install --yes --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home finbins \
    && install --directory --owner=finbins /home/finbins/.cache

WORKDIR /source
COPY requirements.txt .
RUN pip install --no-cache-dir --requirement requirements.txt
COPY . .
RUN pip install --no-cache-dir --no-deps .

USER finbins
WORKDIR /home/finbins
ENV PYTHONUNBUFFERED=1
EXPOSE 8000
ENTRYPOINT ["finbins"]
CMD ["--help"]
