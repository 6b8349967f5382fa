FROM python:3.13-slim
COPY . /src
RUN pip install --no-cache-dir /src && useradd --create-home fullstop
USER fullstop
WORKDIR /home/fullstop
ENTRYPOINT ["fullstop"]
CMD ["api", "--host", "0.0.0.0"]
